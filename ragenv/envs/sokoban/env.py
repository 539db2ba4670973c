"""`ragenv/Sokoban-v0`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from ragenv.config.validation import Unless
from ragenv.core import Observation, StepResult
from ragenv.envs import coordinates, tiles
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.envs.sokoban import views
from ragenv.envs.sokoban.board import DIRECTIONS, Board
from ragenv.envs.sokoban.generator import BoardGenerator, generated
from ragenv.envs.sokoban.levels import read_levels
from ragenv.envs.sokoban.search import solve
from ragenv.images import Pixels
from ragenv.spaces import image_space
from ragenv.splits import Split
from ragenv.tasks.task_sets import Files, from_files

STEP_REWARD = -0.1
BOX_REWARD = 1.0
WIN_REWARD = 10.0

_MOVES_PER_BOX = 10

_Side = Annotated[int, Field(ge=3, le=32)]


class SokobanOptions(EnvOptions):
    size: Annotated[tuple[_Side, _Side], Unless("levels")] = (6, 6)
    """The board has this many rows and columns, with its outer wall. One number gives a square."""
    num_boxes: Annotated[PositiveInt, Unless("levels")] = 1
    """A generated board has this many boxes, and as many targets."""
    solution_length: Annotated[tuple[PositiveInt, PositiveInt] | None, Unless("levels")] = None
    """A generated board's shortest solution has at least the first number of moves and at most
    the second. By default it has at least 1 move, and at most 10 for each box."""
    levels: Files | None = None
    """Boards are read from this level file instead of being generated. Each split may have its own."""
    max_steps: PositiveInt = 100
    """An episode is truncated after this many steps."""
    observation: Literal[
        "grid", "compact", "words", "coordinates", "coordinates_and_grid", "image"
    ] = "grid"
    """`grid` shows the board with spaces between the cells, `compact` shows it without them, and
    `words` describes it. `coordinates` lists where everything is, and `coordinates_and_grid` adds
    the compact grid. `image` shows a picture of the board and no text."""
    symbols: str = views.DEFAULT_SYMBOLS
    """These seven characters stand for a wall, floor, a target, a box on a target, a box, the
    player, and the player on a target."""

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: object) -> object:
        return (size, size) if isinstance(size, int) else size

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        distinct = {symbol for symbol in self.symbols if not symbol.isspace()}
        if not len(distinct) == len(self.symbols) == len(views.MEANINGS):
            meanings = ", ".join(views.MEANINGS)
            raise ValueError(f"symbols needs a different character for: {meanings}.")
        if self.solution_length and self.solution_length[0] > self.solution_length[1]:
            raise ValueError("solution_length is (least, most), but least is the larger.")
        if self.solution_length and self.solution_length[0] > self.max_steps:
            raise ValueError("solution_length starts above max_steps, so no board could be won.")
        return self


class SokobanEnv(TaskEnv[Board]):
    """Push every box onto a target. `options` are the fields of `SokobanOptions`."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    actions = tuple(DIRECTIONS)
    move_cost = -STEP_REWARD

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings = SokobanOptions.parse(options)
        self.max_steps = settings.max_steps
        gap = "" if settings.observation == "compact" else " "
        self._grid = functools.partial(views.as_grid, settings.symbols, gap)
        self._in_words = settings.observation == "words"
        self._view: Callable[[Board], Observation] = (
            views.in_words if self._in_words else self._grid
        )
        self.instructions = views.grid_instructions(settings.symbols)
        if self._in_words:
            self.instructions = views.words_instructions(settings.num_boxes)
        elif settings.observation == "coordinates":
            self._view = views.in_coordinates
            self.instructions = f"{views.RULES}\n{coordinates.LEGEND}"
        elif settings.observation == "coordinates_and_grid":
            self._view = functools.partial(views.in_coordinates_and_grid, settings.symbols)
            self.instructions += f"\n{coordinates.LEGEND}"
        elif settings.observation == "image":
            self._view, self.needs_vision = _in_an_image, True
            self.instructions = f"{views.RULES}\n{views.IMAGE_LEGEND}"
            shape = (settings.size[0] * tiles.TILE, settings.size[1] * tiles.TILE)
            self.observation_space = image_space(None if settings.levels else shape)
        if settings.levels:
            self.tasks = from_files(settings.levels, split, lambda name: read_levels(Path(name)))
        else:
            default_longest = min(_MOVES_PER_BOX * settings.num_boxes, settings.max_steps)
            shortest, longest = settings.solution_length or (1, default_longest)
            height, width = settings.size
            generator = BoardGenerator(height, width, settings.num_boxes, shortest, longest)
            self.tasks = generated(generator, split)

    def begin(self, task: Board) -> Observation:
        self.board = task
        if self._in_words:
            self.instructions = views.words_instructions(task.boxes.bit_count())
        return self._view(task)

    def play(self, action: str) -> StepResult:
        direction = action.strip().capitalize()
        valid = direction in DIRECTIONS
        self.board, reward, solved, moved = _play(self.board, direction if valid else None)
        info = {"success": solved, "valid": valid, "effective": moved}
        return self._view(self.board), reward, solved, False, info

    def render(self) -> str | Pixels | None:
        if self.render_mode is None:
            return None
        is_image = self.render_mode == "rgb_array"
        return tiles.draw(self.picture) if is_image else self._grid(self.board)

    def solve(self) -> list[str] | None:
        """A shortest win; None if there is none, or after `search.SOLVE_BUDGET` box layouts."""
        return solve(self.board)

    @property
    def picture(self) -> str:  # type: ignore[override]
        return views.picture(self.board)


def _in_an_image(board: Board) -> Observation:
    return {"text": "", "image": tiles.draw(views.picture(board))}


@functools.lru_cache(maxsize=4096)  # The episodes of a group keep meeting the same positions.
def _play(before: Board, direction: str | None) -> tuple[Board, float, bool, bool]:
    """The next position, the reward, whether the board is solved, and whether anything moved."""
    board = before.move(direction) if direction else before
    reward = STEP_REWARD + BOX_REWARD * (board.placed - before.placed)
    return board, reward + WIN_REWARD * board.solved, board.solved, board is not before
