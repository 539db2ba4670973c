"""A board as text, and the instructions that explain the text."""

import functools

from ragenv.envs.coordinates import as_coordinates
from ragenv.envs.sokoban.board import DIRECTIONS, NOTATION, Board, cells

DEFAULT_SYMBOLS = "#_O√XPS"
MEANINGS = ("wall", "floor", "target", "box on a target", "box", "you", "you on a target")
RULES = (
    "This is Sokoban. Push every box onto a target. Walking into a box pushes it one cell, "
    "if that cell is free. Boxes cannot be pulled."
)
IMAGE_LEGEND = (
    "In the picture you are the blue disc. Boxes are brown, or green once they are on a target. "
    "Targets have a red frame, and walls are dark."
)

_KINDS = {"Walls": "#", "Targets": ".*+", "Boxes": "$*", "You": "@+"}
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def words_instructions(num_boxes: int) -> str:
    if num_boxes == 1:
        return "Push the box onto the target."
    return "Push every box onto a target. Each box's place is given as seen from you."


def grid_instructions(symbols: str) -> str:
    legend = ", ".join(f"{s} {meaning}" for s, meaning in zip(symbols, MEANINGS, strict=True))
    return f"{RULES}\nSymbols: {legend}."


def in_coordinates(board: Board) -> str:
    return as_coordinates(board.rows(), _KINDS)


def in_coordinates_and_grid(symbols: str, board: Board) -> str:
    return f"{in_coordinates(board)}\n{as_grid(symbols, '', board)}"


@functools.lru_cache(maxsize=4096)
def picture(board: Board) -> str:
    return "\n".join(board.rows())


@functools.lru_cache(maxsize=4096)
def as_grid(symbols: str, gap: str, board: Board) -> str:
    """One symbol per cell. With a space as the gap, tokenizers give each cell its own token."""
    rows = picture(board).translate(str.maketrans(NOTATION, symbols)).split("\n")
    return "\n".join(map(gap.join, rows))


@functools.lru_cache(maxsize=4096)
def in_words(board: Board) -> str:
    """Offsets and adjacent walls. It omits walls farther away, and says nothing of what to do.

    What changes least often comes first, so that the prompts of an episode share a long prefix.
    """
    walls = [
        name.lower()
        for name, (down, right) in DIRECTIONS.items()
        if not (board.floor >> (board.player + down * board.width + right)) & 1
    ]
    several = board.boxes.bit_count() > 1
    boxes = {f"box {n}" if several else "box": box for n, box in enumerate(cells(board.boxes), 1)}
    lines = []
    for name, box in boxes.items():
        offsets = ", ".join(_offset(board, box, target) for target in cells(board.targets))
        lines.append(f"Target from {name}: {offsets}")
    lines.append(f"Walls: {' '.join(walls) or 'none'}")
    for name, box in boxes.items():
        lines.append(f"{name.capitalize()}: {_offset(board, board.player, box)}")
    return "\n".join(lines)


def _offset(board: Board, origin: int, cell: int) -> str:
    """For example 'one up two left'. Numbers are spelled out: a digit costs an extra token."""
    down = cell // board.width - origin // board.width
    right = cell % board.width - origin % board.width
    parts = []
    if down:
        parts.append(f"{_in_letters(abs(down))} {'up' if down < 0 else 'down'}")
    if right:
        parts.append(f"{_in_letters(abs(right))} {'left' if right < 0 else 'right'}")
    return " ".join(parts) or "same cell"


def _in_letters(number: int) -> str:
    return _NUMBERS[number] if number < len(_NUMBERS) else str(number)
