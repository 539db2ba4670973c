"""Reads level collections in the usual Sokoban notation."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from ragenv.envs.sokoban.board import DIRECTIONS, Board
from ragenv.errors import UsageError
from ragenv.files.text import read_text

MAX_SIDE = 128

_FLOORS = str.maketrans("-_\u00a0", "   ")
_NOT_A_CELL = re.compile(r"[^#@+$*. ]")
_WALLED = re.compile(r"\s*#\S*#|\s*#[^@$]*[@$].*#|\s*#[^\s#].*#")
_RUN_LENGTH = re.compile(r"(?=.*#)(?=.*[2-9|]|.*1\d)[\d#@+$*.|() ]*[#|)] *")
_NUMBERED_TITLE = re.compile(r" *#+ +\d+ +#+ *")
_RUN = re.compile(r"(\d+)([^\d(])|(\d*)\(([^()\d]*)\)")

_Line = tuple[int, str]  # Its number and its text.


def read_levels(path: Path) -> tuple[Board, ...]:
    return _parse(read_text(path), path)


@functools.lru_cache(maxsize=8)  # The members of a group all open the same file.
def _parse(text: str, path: Path) -> tuple[Board, ...]:
    lines = [
        (number, row.rstrip())
        for number, line in enumerate(text.split("\n"), start=1)
        for row in _rows(line.partition(";")[0].translate(_FLOORS), f"{path}, line {number}")
    ]
    blocks = [list(block) for is_row, block in itertools.groupby(lines, _is_row) if is_row]
    # A block of nothing but # and * only decorates a comment.
    levels = [block for block in blocks if any(row.strip("#* ") for _, row in block)]
    if not levels:
        raise UsageError(f"{path} holds no Sokoban level: no line is a row of '#@+$*.' and floor.")
    try:
        return tuple(map(_board, levels))
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from None


def _rows(line: str, place: str) -> list[str]:
    """Expands a line in run-length form: `"3#|#2(. )#"` gives `"###"` and `"#. . #"`."""
    if not _RUN_LENGTH.fullmatch(line) or _NUMBERED_TITLE.fullmatch(line):
        return [line]

    def expanded(run: re.Match[str]) -> str:
        count, text = run[1] or run[3] or "1", run[2] or run[4]
        if len(count) > 5 or len(line) + int(count) * len(text) > 2 * MAX_SIDE**2:
            raise UsageError(f"{place}: the level is larger than {MAX_SIDE}x{MAX_SIDE}.")
        return text * int(count)

    while _RUN.search(line):
        line = _RUN.sub(expanded, line, count=1)
    rows = line.rstrip().removesuffix("|").split("|")
    is_whole_level = len(rows) > 2 and rows[-1].strip("# ") == "" and not line.endswith("|")
    return [*rows, ""] if is_whole_level else rows


def _is_row(line: _Line) -> bool:
    """Rows with a stray character count too, so that they are reported and not skipped."""
    text = line[1]
    if "#" not in text:
        return False
    return not _NOT_A_CELL.search(text) or bool(_WALLED.fullmatch(text))


def _board(block: Sequence[_Line]) -> Board:
    line = block[0][0]
    for number, row in block:
        if stray := _NOT_A_CELL.search(row):
            where = f"line {number}, column {stray.start() + 1}"
            raise UsageError(f"{where}: {stray.group()!r} is not one of '#@+$*.-_' or a space.")
    indent = min(len(row) - len(row.lstrip()) for _, row in block)
    width = max(len(row) for _, row in block) - indent
    if max(width, len(block)) > MAX_SIDE:
        raise UsageError(f"line {line}: the level is larger than {MAX_SIDE}x{MAX_SIDE}.")
    grid = "".join(row[indent:].ljust(width) for _, row in block)

    def cell_set(symbols: str) -> int:
        return sum(1 << cell for cell, symbol in enumerate(grid) if symbol in symbols)

    players, boxes, targets = cell_set("@+"), cell_set("$*"), cell_set(".*+")
    if players.bit_count() != 1:
        raise UsageError(f"line {line}: the level has {players.bit_count()} players, not one.")
    if boxes.bit_count() != targets.bit_count() or not boxes:
        counts = f"{boxes.bit_count()} boxes and {targets.bit_count()} targets"
        raise UsageError(f"line {line}: the level has {counts}; it needs a target for each box.")
    if boxes == targets:
        raise UsageError(f"line {line}: the level is already solved.")
    player = players.bit_length() - 1
    floor = _enclosed_floor(grid, width, player, line)
    if (boxes ^ targets) & ~floor:
        raise UsageError(f"line {line}: a box or target is walled off from the player.")
    # Placed boxes out of reach are decoration, and become wall.
    return Board(len(block), width, floor, targets & floor, boxes & floor, player)


def _enclosed_floor(grid: str, width: int, player: int, first_line: int) -> int:
    """The cells on the player's side of the walls."""
    floor = 1 << player
    frontier = [player]
    while frontier:
        cell = frontier.pop()
        row, column = divmod(cell, width)
        if row in (0, len(grid) // width - 1) or column in (0, width - 1):
            raise UsageError(f"line {first_line + row}: the wall around the level has a gap.")
        for down, right in DIRECTIONS.values():
            neighbour = cell + down * width + right
            if grid[neighbour] != "#" and not (floor >> neighbour) & 1:
                floor |= 1 << neighbour
                frontier.append(neighbour)
    return floor
