"""A Sokoban position and the rule that moves it.

Cells are numbered row by row, and a set of cells is an integer with one bit per cell. The outer
ring of every board is wall, so a step from a floor cell never leaves the board.
"""

from collections.abc import Iterator
from typing import NamedTuple

DIRECTIONS = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}

# One character per kind of cell, as level files write them.
NOTATION = "# .*$@+"


def cells(mask: int) -> Iterator[int]:
    """The cells of a set, in reading order."""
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
        if not floor >> player & 1:
            return self
        if boxes >> player & 1:
            beyond = 1 << player + stride
            if not floor & ~boxes & beyond:
                return self
            boxes ^= 1 << player | beyond
        return Board(height, width, floor, targets, boxes, player)

    def rows(self) -> list[str]:
        """The board in `NOTATION`."""
        grid = list(f"{self.floor:0{self.height * self.width}b}"[::-1].translate(_WALL_OR_FLOOR))
        for cell in cells(self.targets):
            grid[cell] = "."
        for cell in cells(self.boxes):
            grid[cell] = "*" if grid[cell] == "." else "$"
        grid[self.player] = "+" if grid[self.player] == "." else "@"
        text = "".join(grid)
        return [text[start : start + self.width] for start in range(0, len(text), self.width)]

    def canonical(self) -> str:
        """One text for this board and all its rotations, mirror images and shifts."""
        rows = [row for row in self.rows() if row.strip("#")]
        columns = [line for line in map("".join, zip(*rows, strict=True)) if line.strip("#")]
        rows = list(map("".join, zip(*columns, strict=True)))
        upright = ["\n".join(lines) for lines in (rows, rows[::-1], columns, columns[::-1])]
        return min(upright + [text[::-1] for text in upright])


_WALL_OR_FLOOR = str.maketrans("01", "# ")
