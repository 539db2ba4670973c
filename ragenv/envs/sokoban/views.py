"""A board as text, and the instructions that explain that text."""

from ragenv.envs.sokoban.board import DIRECTIONS, NOTATION, Board, cells

DEFAULT_SYMBOLS = "#_O√XPS"
MEANINGS = ("wall", "floor", "target", "box on a target", "box", "you", "you on a target")

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


class GridView:
    """One symbol per cell. With a space between cells, tokenizers give each cell its own token."""

    def __init__(self, symbols: str, gap: str) -> None:
        self._symbols = str.maketrans(NOTATION, symbols)
        self._gap = gap
        legend = ", ".join(f"{s} {meaning}" for s, meaning in zip(symbols, MEANINGS, strict=True))
        self.instructions = (
            "This is Sokoban. Push every box onto a target. Walking into a box pushes it one cell, "
            f"if that cell is free. Boxes cannot be pulled.\nSymbols: {legend}."
        )

    def __call__(self, board: Board) -> str:
        return "\n".join(self._gap.join(row.translate(self._symbols)) for row in board.rows())


class WordsView:
    """Offsets and adjacent walls. It omits walls farther away, and says nothing of what to do.

    What changes least often comes first, so that the prompts of an episode share a long prefix.
    """

    instructions = "Push the box onto the target."

    def __call__(self, board: Board) -> str:
        walls = [
            name.lower()
            for name, (down, right) in DIRECTIONS.items()
            if not board.floor >> board.player + down * board.width + right & 1
        ]
        boxes = list(cells(board.boxes))
        names = ["box"] if len(boxes) == 1 else [f"box {n + 1}" for n in range(len(boxes))]
        lines = [
            f"Target from {name}: "
            + ", ".join(_offset(board, box, target) for target in cells(board.targets))
            for name, box in zip(names, boxes, strict=True)
        ]
        lines.append(f"Walls: {' '.join(walls) or 'none'}")
        for name, box in zip(names, boxes, strict=True):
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
