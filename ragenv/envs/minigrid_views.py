"""What an agent sees in one of minigrid's worlds, in words or as a picture."""

from collections.abc import Iterator
from typing import Any

from ragenv.errors import require
from ragenv.images import Pixels

ACTIONS = ("left", "right", "forward", "pick up", "drop", "toggle")
"""In the order of minigrid's numbers for them."""
RULES = (
    "You are in a grid of rooms, and see only what is in front of you. Left and right turn you "
    "on the spot. You pick up, drop and toggle in the cell that you face, and toggling opens or "
    "closes a door or a box. A locked door needs the key of its colour. To go to a thing, stand "
    "next to it and face it."
)
PICTURE_LEGEND = (
    "In the picture you are the red triangle, facing up, on top of what you carry. What you cannot "
    "see is darker."
)
TILE = 16
"""The side of a cell in a picture, in pixels."""

_NOT_THINGS = ("unseen", "empty", "wall", "floor")
_DIRECTIONS = {"ahead": (0, -1), "left": (-1, 0), "right": (1, 0)}


def task_of(world: Any) -> str:
    """After a reset, the text that tells this task from another."""
    return f"{world.mission}\n{world.hash()}"


def mission(observation: dict[str, Any]) -> str:
    return f"Goal: {observation['mission']}."


def as_picture(observation: dict[str, Any]) -> Pixels:
    """It is drawn from the observation alone, so it cannot show what is out of sight."""
    grid, is_seen = require("minigrid.core.grid", "babyai").Grid.decode(observation["image"])
    own_cell, up = (grid.width // 2, grid.height - 1), 3
    pixels: Pixels = grid.render(TILE, own_cell, up, highlight_mask=is_seen)
    return pixels


def in_words(observation: dict[str, Any]) -> str:
    """The mission, the nearest walls, and each thing in sight, from near to far.

    It tells no more than minigrid's own observation does.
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
    lines = [mission(observation)]
    if walls := ", ".join(_walls(cells, names.OBJECT_TO_IDX["wall"])):
        lines.append(f"Wall: {walls}.")
    lines += [f"{name.capitalize()}: {_offset(ahead, right)}." for ahead, right, name in things]
    return "\n".join(lines)


def _walls(cells: list[list[list[int]]], wall: int) -> Iterator[str]:
    size = len(cells)
    for direction, (dx, dy) in _DIRECTIONS.items():
        for steps in range(1, size if dy else size // 2 + 1):
            if cells[size // 2 + dx * steps][size - 1 + dy * steps][0] == wall:
                yield f"{steps} {direction}"
                break


def _offset(ahead: int, right: int) -> str:
    parts = [f"{ahead} ahead"] if ahead else []
    if right:
        parts.append(f"{abs(right)} {'right' if right > 0 else 'left'}")
    return ", ".join(parts) or "you carry it"
