"""`ragenv/Sokoban-v0`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, field_validator, model_validator

from ragenv.core import TextEnv
from ragenv.envs.sokoban.board import DIRECTIONS, Board
from ragenv.envs.sokoban.generator import Generator
from ragenv.envs.sokoban.image import draw
from ragenv.envs.sokoban.search import solve
from ragenv.envs.sokoban.tasks import Task, check_feasible, file_tasks, generated_task
from ragenv.envs.sokoban.views import (
    DEFAULT_SYMBOLS,
    MEANINGS,
    WORDS_INSTRUCTIONS,
    as_grid,
    grid_instructions,
    in_words,
)
from ragenv.errors import UsageError
from ragenv.splits import Split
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
    levels: Path | None = None
    """A level file to play in place of generated boards."""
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
        unused = self.model_fields_set & {"size", "num_boxes", "solution_length"}
        if self.levels and unused:
            raise ValueError(f"{min(unused)} shapes generated boards; it cannot go with levels.")
        return self


class SokobanEnv(TextEnv):
    """Push every box onto a target. `options` are the fields of `SokobanOptions`.

    Generated boards come from the train split unless told otherwise; a level file is used whole.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    actions = tuple(DIRECTIONS)

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        super().__init__()
        if split not in (None, "train", "val", "test"):
            raise UsageError(f"split={split!r}: choose train, val or test.")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise UsageError(f"render_mode={render_mode!r}: choose ansi or rgb_array.")
        self.render_mode = render_mode
        settings = SokobanOptions.parse(options)
        self._max_steps = settings.max_steps
        gap = "" if settings.observation == "compact" else " "
        self._grid = functools.partial(as_grid, settings.symbols, gap)
        words = settings.observation == "words"
        self._view: Callable[[Board], str] = in_words if words else self._grid
        self.instructions = WORDS_INSTRUCTIONS if words else grid_instructions(settings.symbols)
        self._split = split or "train"
        self._source: Generator | tuple[Task, ...]
        if settings.levels:
            self._source = file_tasks(settings.levels, split)
        else:
            lengths = settings.solution_length or (1, _MOVES_PER_BOX * settings.num_boxes)
            self._source = Generator(*settings.size, settings.num_boxes, *lengths)
            check_feasible(self._source, self._split)
        self._board: Board | None = None
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = self._pick(seed, (options or {}).get("index"))
        self._board, self._steps = task.board, 0
        return self._view(task.board), {"task_id": task.id}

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
    def board(self) -> Board:
        if self._board is None:
            raise ResetNeeded("Call reset() before playing.")
        return self._board

    def _pick(self, seed: int | None, index: object) -> Task:
        if isinstance(self._source, Generator):
            if index is not None:
                raise UsageError("The index option needs levels=PATH; generated boards go by seed.")
            return generated_task(
                self._source, self._split, self.np_random.bit_generator.random_raw()
            )
        count = len(self._source)
        if index is None:
            # Consecutive seeds walk through the file, so a stream meets every level equally often.
            index = self.np_random.integers(count) if seed is None else seed % count
        if not isinstance(index, int | np.integer) or not 0 <= index < count:
            raise UsageError(f"index={index!r}: the levels are numbered 0 to {count - 1}.")
        return self._source[index]
