"""`ragenv/FrozenLake-v0`."""

import functools
import itertools
import random
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from ragenv.config.validation import Needs
from ragenv.core import Observation, StepResult
from ragenv.envs import coordinates, tiles
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.spaces import image_space
from ragenv.splits import Split, canonical_grid, task_id
from ragenv.tasks.task_sets import Generated

Cell = tuple[int, int]

# In this order, each direction's neighbours are the two at right angles to it.
_MOVES = {"Left": (0, -1), "Down": (1, 0), "Right": (0, 1), "Up": (-1, 0)}
_NAMES = tuple(_MOVES)
_KINDS = {"Holes": "OX", "Goal": "G√", "You": "PX√"}
_PLAYER_ON = {"_": "P", "O": "X", "G": "√"}
_TO_PICTURE = str.maketrans("_OGPX√", " o.@x+")
_MAPS_PER_RESET = 20_000


class FrozenLakeOptions(EnvOptions):
    size: int = Field(default=4, ge=2, le=32)
    """The lake has this many rows, and as many columns."""
    ice: float = Field(default=0.8, gt=0, le=1)
    """Each cell is ice with this probability, and otherwise a hole."""
    slippery: bool = True
    """If true, a move may go to either side instead of as intended."""
    success_rate: Annotated[float | None, Needs("slippery")] = Field(default=None, ge=0, le=1)
    """On slippery ice, a move goes as intended with this probability. By default it is one third."""
    max_steps: PositiveInt = 100
    """An episode is truncated after this many steps."""
    observation: Literal["grid", "compact", "coordinates", "coordinates_and_grid", "image"] = "grid"
    """`grid` shows the map with spaces between the cells, and `compact` shows it without.
    `coordinates` lists where everything is, and `coordinates_and_grid` adds the compact map.
    `image` shows a picture of the map and no text."""


class Lake(NamedTuple):
    id: str
    rows: tuple[str, ...]
    """`_` ice, `O` hole and `G` goal."""
    start: Cell


class FrozenLakeEnv(TaskEnv[Lake]):
    """Cross the ice to the goal. `options` are the fields of `FrozenLakeOptions`."""

    actions = _NAMES

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = FrozenLakeOptions.parse(options)
        self.tasks = _generated(settings.size, settings.ice, split)
        self.max_steps = settings.max_steps
        self.deterministic = not settings.slippery or settings.success_rate == 1
        warning = ""
        if not self.deterministic:
            warning = " The ice is slippery: a move may take you sideways instead."
        lines = [f"Cross the frozen lake to the goal without falling into a hole.{warning}"]
        if settings.observation == "image":
            lines.append(
                "In the picture you are the blue disc. Holes are black, and the goal has a red frame."
            )
            self.needs_vision = True
            self.observation_space = image_space((settings.size * tiles.TILE,) * 2)
        elif settings.observation != "coordinates":
            lines.append(
                "Symbols: P you, _ ice, O hole, G goal, X you in a hole, √ you on the goal."
            )
        if settings.observation.startswith("coordinates"):
            lines.append(coordinates.LEGEND)
        self.instructions = "\n".join(lines)

    def begin(self, task: Lake) -> Observation:
        self._player = task.start
        return self._view()

    def play(self, action: str) -> StepResult:
        before = self._player
        name = action.strip().capitalize()
        if name in _MOVES:
            direction = _NAMES[(_NAMES.index(name) + self._slip()) % 4]
            self._player = _move(self.task.rows, before, direction)
        won = self._ground() == "G"
        info = {"success": won, "valid": name in _MOVES, "effective": self._player != before}
        return self._view(), float(won), self._ground() != "_", False, info

    def solve(self) -> list[str] | None:
        """A shortest path, which wins for certain only if the ice is not slippery."""
        return _shortest_path(self.task.rows, self._player)

    @property
    def picture(self) -> str:  # type: ignore[override]
        return "\n".join(self._rows()).translate(_TO_PICTURE)

    def _ground(self) -> str:
        row, column = self._player
        return self.task.rows[row][column]

    def _slip(self) -> int:
        """How a move slips: -1 or 1 for a quarter turn to either side, and 0 for not at all."""
        if not self._options.slippery:
            return 0
        if (rate := self._options.success_rate) is None:
            return int(self.np_random.integers(-1, 2))
        return int(self.np_random.choice([0, -1, 1], p=[rate, (1 - rate) / 2, (1 - rate) / 2]))

    def _view(self) -> Observation:
        if self._options.observation == "image":
            return {"text": "", "image": tiles.draw(self.picture)}
        rows, style = self._rows(), self._options.observation
        if style == "grid":
            return "\n".join(map(" ".join, rows))
        listed = [coordinates.as_coordinates(rows, _KINDS)] if style != "compact" else []
        return "\n".join(listed if style == "coordinates" else [*listed, *rows])

    def _rows(self) -> list[str]:
        row, column = self._player
        rows = list(self.task.rows)
        rows[row] = rows[row][:column] + _PLAYER_ON[rows[row][column]] + rows[row][column + 1 :]
        return rows


@functools.lru_cache(maxsize=64)
def _generated(size: int, ice: float, split: Split | None) -> Generated[Lake]:
    remedy = f"with size={size} and ice={ice}. Raise either."
    lakes = Generated(functools.partial(_lakes, size, ice), split, remedy)
    lakes.draw(0)  # Settings that give no lake fail now, and not at some later reset.
    return lakes


def _lakes(size: int, ice: float, rng: random.Random) -> Iterator[Lake]:
    places = list(itertools.product(range(size), range(size)))
    for _ in range(_MAPS_PER_RESET):
        cells = [["_" if rng.random() < ice else "O" for _ in range(size)] for _ in range(size)]
        start, goal = rng.sample(places, 2)
        cells[start[0]][start[1]] = "P"
        cells[goal[0]][goal[1]] = "G"
        marked = ["".join(row) for row in cells]
        rows = tuple(row.replace("P", "_") for row in marked)
        if _shortest_path(rows, start):
            yield Lake(task_id(canonical_grid(marked)), rows, start)


def _move(rows: tuple[str, ...], cell: Cell, name: str) -> Cell:
    row, column = cell[0] + _MOVES[name][0], cell[1] + _MOVES[name][1]
    return (row, column) if 0 <= row < len(rows) and 0 <= column < len(rows) else cell


def _shortest_path(rows: tuple[str, ...], start: Cell) -> list[str] | None:
    paths: dict[Cell, list[str]] = {start: []}
    frontier = [start]
    for cell in frontier:
        ground = rows[cell[0]][cell[1]]
        if ground == "G":
            return paths[cell]
        if ground == "O":
            continue
        for name in _MOVES:
            reached = _move(rows, cell, name)
            if reached not in paths:
                paths[reached] = [*paths[cell], name]
                frontier.append(reached)
    return None
