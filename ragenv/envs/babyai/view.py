"""Puts what the agent sees into words. It tells no more than minigrid's own observation does."""

from collections.abc import Iterator
from typing import Any

from ragenv.errors import require

_NOT_THINGS = ("unseen", "empty", "wall", "floor")
_DIRECTIONS = {"ahead": (0, -1), "left": (-1, 0), "right": (1, 0)}


def describe(observation: dict[str, Any]) -> str:
    """The mission, the nearest walls, and each thing in sight, from near to far.

    `image[x][y]` holds the numbers of a cell's kind, colour and state. The agent is in the middle of
    the last row and faces up, and its own cell holds what it carries.
    """
    cells = observation["image"].tolist()
    names = require("minigrid.core.constants", "babyai")
    own_x, own_y = len(cells) // 2, len(cells) - 1
    states = {number: state for state, number in names.STATE_TO_IDX.items()}
    things = []
    for x, column in enumerate(cells):
        for y, (kind_number, colour, state) in enumerate(column):
            if (kind := names.IDX_TO_OBJECT[kind_number]) not in _NOT_THINGS:
                name = f"{names.IDX_TO_COLOR[colour]} {kind}"
                name = f"{states[state]} {name}" if kind == "door" else name
                things.append((own_y - y, x - own_x, name))
    things.sort(key=lambda thing: thing[0] + abs(thing[1]))
    lines = [f"Goal: {observation['mission']}."]
    if walls := ", ".join(_walls(cells, names.OBJECT_TO_IDX["wall"])):
        lines.append(f"Wall: {walls}.")
    lines += [f"{name.capitalize()}: {_place(ahead, right)}." for ahead, right, name in things]
    return "\n".join(lines)


def _walls(cells: list[list[list[int]]], wall: int) -> Iterator[str]:
    size = len(cells)
    for direction, (dx, dy) in _DIRECTIONS.items():
        for steps in range(1, size if dy else size // 2 + 1):
            if cells[size // 2 + dx * steps][size - 1 + dy * steps][0] == wall:
                yield f"{steps} {direction}"
                break


def _place(ahead: int, right: int) -> str:
    parts = [f"{ahead} ahead"] if ahead else []
    if right:
        parts.append(f"{abs(right)} {'right' if right > 0 else 'left'}")
    return ", ".join(parts) or "you carry it"
