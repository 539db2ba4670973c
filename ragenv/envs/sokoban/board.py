"""A Sokoban position and the rule that moves it.

Cells are numbered row by row, and a set of cells is an integer with one bit per cell. The outer
ring of every board is wall, so a step from a floor cell never leaves the board.

On a board of width 5, row 1 and column 2 is cell 7, and the set of cells 7 and 8 is
`(1 << 7) | (1 << 8)`. Shifting a set left by 1 moves it one column right, and by 5 one row down.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ragenv.splits import canonical_grid, task_id

DIRECTIONS = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}

# As level files write them: wall, floor, target, box on target, box, player, player on target.
NOTATION = "# .*$@+"
_WALL_OR_FLOOR = str.maketrans("01", "# ")


def cells(mask: int) -> Iterator[int]:
    """The cells of a set, in reading order: `0b10100` -> 2, 4."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Board(NamedTuple):
    height: int
    width: int
    floor: int
    targets: int
    boxes: int
    player: int

    @property
    def id(self) -> str:
        """The id of the task that starts from this position."""
        return _task_id(self)

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets

    @property
    def placed(self) -> int:
        """How many boxes stand on targets."""
        return (self.boxes & self.targets).bit_count()

    def move(self, direction: str) -> "Board":
        """The position after one move; this very object if the move is blocked."""
        height, width, floor, targets, boxes, player = self
        down, right = DIRECTIONS[direction]
        stride = down * width + right
        player += stride
        if not (floor >> player) & 1:
            return self
        if (boxes >> player) & 1:
            beyond = 1 << (player + stride)
            if not floor & ~boxes & beyond:
                return self
            boxes ^= (1 << player) | beyond
        return Board(height, width, floor, targets, boxes, player)

    def rows(self) -> list[str]:
        """The board in `NOTATION`."""
        floor_bits = f"{self.floor:0{self.height * self.width}b}"[::-1]  # Cell 0 comes first.
        grid = list(floor_bits.translate(_WALL_OR_FLOOR))
        for cell in cells(self.targets):
            grid[cell] = "."
        for cell in cells(self.boxes):
            grid[cell] = "*" if grid[cell] == "." else "$"
        grid[self.player] = "+" if grid[self.player] == "." else "@"
        text = "".join(grid)
        return [text[start : start + self.width] for start in range(0, len(text), self.width)]


@functools.lru_cache(maxsize=4096)  # Every reset asks for it.
def _task_id(board: Board) -> str:
    """A board shares its id with its rotations, its mirror images and its shifts within the wall."""
    rows = [row for row in board.rows() if row.strip("#")]
    columns = [line for line in map("".join, zip(*rows, strict=True)) if line.strip("#")]
    return task_id(canonical_grid(columns))
