"""`ragenv/Sokoban-v0`."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, field_validator, model_validator

from ragenv.envs.base import TaskEnv
from ragenv.envs.sokoban.board import DIRECTIONS, NOTATION, Board
from ragenv.envs.sokoban.generator import Generator
from ragenv.envs.sokoban.image import draw
from ragenv.envs.sokoban.search import solve
from ragenv.envs.sokoban.tasks import Task, generated, level_tasks
from ragenv.envs.sokoban.views import (
    DEFAULT_SYMBOLS,
    MEANINGS,
    as_grid,
    grid_instructions,
    in_words,
    words_instructions,
)
from ragenv.splits import Split
from ragenv.tasks.sources import Files, from_files
from ragenv.validation import Settings

STEP_REWARD = -0.1
BOX_REWARD = 1.0
WIN_REWARD = 10.0

_DIRECTION_BY_NAME = {name.lower(): name for name in DIRECTIONS}
_MOVES_PER_BOX = 10

_Side = Annotated[int, Field(ge=3, le=32)]


class SokobanOptions(Settings):
    size: tuple[_Side, _Side] = (6, 6)
    """Rows and columns, the outer wall included. One number gives a square."""
    num_boxes: PositiveInt = 1
    """Boxes, and as many targets."""
    solution_length: tuple[PositiveInt, PositiveInt] | None = None
    """Least and most moves in a board's shortest solution. By default 1 to 10 per box."""
    levels: Files | None = None
    """A level file to play in place of generated boards, or one for each split."""
    max_steps: PositiveInt = 100
    """Steps after which an episode is truncated."""
    observation: Literal["grid", "compact", "words"] = "grid"
    """The board with spaces between cells, without them, or described in words."""
    symbols: str = DEFAULT_SYMBOLS
    """Seven characters: wall, floor, target, box on target, box, player, player on target."""

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: object) -> object:
        return (size, size) if isinstance(size, int) else size

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        distinct = {symbol for symbol in self.symbols if not symbol.isspace()}
        if not len(distinct) == len(self.symbols) == len(MEANINGS):
            raise ValueError(f"symbols needs a different character for: {', '.join(MEANINGS)}.")
        if self.solution_length and self.solution_length[0] > self.solution_length[1]:
            raise ValueError("solution_length is (least, most), but least is the larger.")
        if self.solution_length and self.solution_length[0] > self.max_steps:
            raise ValueError("solution_length starts above max_steps, so no board could be won.")
        if self.levels:
            self.refuse_unused({"size", "num_boxes", "solution_length"}, "levels")
        return self


class SokobanEnv(TaskEnv[Task]):
    """Push every box onto a target. `options` are the fields of `SokobanOptions`."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    actions = tuple(DIRECTIONS)

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        super().__init__(split, render_mode)
        settings = SokobanOptions.parse(options)
        self._max_steps = settings.max_steps
        gap = "" if settings.observation == "compact" else " "
        self._grid = functools.partial(as_grid, settings.symbols, gap)
        self._words = settings.observation == "words"
        self._view: Callable[[Board], str] = in_words if self._words else self._grid
        self.instructions = grid_instructions(settings.symbols)
        if self._words:
            self.instructions = words_instructions(settings.num_boxes > 1)
        if settings.levels:
            self.tasks = from_files(settings.levels, split, level_tasks)
        else:
            longest = min(_MOVES_PER_BOX * settings.num_boxes, settings.max_steps)
            lengths = settings.solution_length or (1, longest)
            self.tasks = generated(Generator(*settings.size, settings.num_boxes, *lengths), split)
        self._board: Board | None = None
        self._steps = 0

    def begin(self, task: Task) -> str:
        self._board, self._steps = task.board, 0
        if self._words:
            self.instructions = words_instructions(task.board.boxes.bit_count() > 1)
        return self._view(task.board)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        before = self.board
        direction = _DIRECTION_BY_NAME.get(str(action).strip().lower())
        reward = 0.0
        if not before.solved:
            self._steps += 1
            self._board = before.move(direction) if direction else before
            reward = STEP_REWARD + BOX_REWARD * (self._board.placed - before.placed)
            reward += WIN_REWARD * self._board.solved
        board = self.board
        solved = board.solved
        info = {"success": solved, "valid": direction is not None, "effective": board is not before}
        return (
            self._view(board),
            reward,
            solved,
            not solved and self._steps >= self._max_steps,
            info,
        )

    def render(self) -> str | NDArray[np.uint8] | None:
        if self.render_mode is None:
            return None
        board = self.board
        return draw(board) if self.render_mode == "rgb_array" else self._grid(board)

    def solve(self) -> list[str] | None:
        """A shortest win; None if there is none, or after `search.SOLVE_BUDGET` box layouts."""
        return solve(self.board)

    @property
    def picture(self) -> str:
        return as_grid(NOTATION, "", self.board)

    @property
    def board(self) -> Board:
        if self._board is None:
            raise ResetNeeded("Call reset() before playing.")
        return self._board
