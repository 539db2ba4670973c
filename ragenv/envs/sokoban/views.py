"""A board as text, and the instructions that explain that text."""

import functools

from ragenv.envs.sokoban.board import DIRECTIONS, NOTATION, Board, cells

DEFAULT_SYMBOLS = "#_O√XPS"
MEANINGS = ("wall", "floor", "target", "box on a target", "box", "you", "you on a target")

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def words_instructions(several_boxes: bool) -> str:
    if not several_boxes:
        return "Push the box onto the target."
    return "Push every box onto a target. Each box's place is given as seen from you."


def grid_instructions(symbols: str) -> str:
    legend = ", ".join(f"{s} {meaning}" for s, meaning in zip(symbols, MEANINGS, strict=True))
    return (
        "This is Sokoban. Push every box onto a target. Walking into a box pushes it one cell, "
        f"if that cell is free. Boxes cannot be pulled.\nSymbols: {legend}."
    )


@functools.lru_cache(maxsize=4096)
def as_grid(symbols: str, gap: str, board: Board) -> str:
    """One symbol per cell. With a space as the gap, tokenizers give each cell its own token."""
    table = str.maketrans(NOTATION, symbols)
    return "\n".join(gap.join(row.translate(table)) for row in board.rows())


@functools.lru_cache(maxsize=4096)
def in_words(board: Board) -> str:
    """Offsets and adjacent walls. It omits walls farther away, and says nothing of what to do.

    What changes least often comes first, so that the prompts of an episode share a long prefix.
    """
    walls = [
        name.lower()
        for name, (down, right) in DIRECTIONS.items()
        if not board.floor >> board.player + down * board.width + right & 1
    ]
    several = board.boxes.bit_count() > 1
    boxes = {f"box {n}" if several else "box": box for n, box in enumerate(cells(board.boxes), 1)}
    lines = [
        f"Target from {name}: "
        + ", ".join(_offset(board, box, target) for target in cells(board.targets))
        for name, box in boxes.items()
    ]
    lines.append(f"Walls: {' '.join(walls) or 'none'}")
    for name, box in boxes.items():
        lines.append(f"{name.capitalize()}: {_offset(board, board.player, box)}")
    return "\n".join(lines)


def _offset(board: Board, origin: int, cell: int) -> str:
    """For example 'one up two left'. Numbers are spelled out: a digit costs an extra token."""
    down = cell // board.width - origin // board.width
    right = cell % board.width - origin % board.width
    parts = [
        f"{_NUMBERS[abs(n)] if abs(n) < len(_NUMBERS) else abs(n)} {back if n < 0 else forth}"
        for n, back, forth in ((down, "up", "down"), (right, "left", "right"))
        if n
    ]
    return " ".join(parts) or "same cell"
