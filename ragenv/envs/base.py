"""What the built-in environments share."""

import functools
from typing import Any, Generic, TypeVar, get_args

from gymnasium.error import ResetNeeded

from ragenv.core import TextEnv
from ragenv.errors import UsageError
from ragenv.splits import Split
from ragenv.tasks.task_sets import HasId, TaskSet

T = TypeVar("T", bound=HasId)

StepResult = tuple[str, float, bool, bool, dict[str, Any]]


def check_split(split: Split | None) -> Split | None:
    if split not in (None, *get_args(Split)):
        raise UsageError(f"split={split!r}: choose train, val or test.")
    return split


class TaskEnv(TextEnv, Generic[T]):
    """Plays one task from `tasks` per episode. Without a split, generated tasks are training tasks."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012
    tasks: TaskSet[T]

    def __init__(self, split: Split | None, render_mode: str | None) -> None:
        super().__init__()
        check_split(split)
        modes = self.metadata["render_modes"]
        if render_mode not in (None, *modes):
            raise UsageError(f"render_mode={render_mode!r}: choose {' or '.join(modes)}.")
        self.render_mode = render_mode
        self._task: T | None = None
        self._last_observation = ""

    @property
    def task(self) -> T:
        if self._task is None:
            raise ResetNeeded("Call reset() before playing.")
        return self._task

    @functools.cached_property  # Unlike a plain property, it lets a subclass assign to it.
    def task_count(self) -> int | None:  # type: ignore[override]
        return self.tasks.count

    def begin(self, task: T) -> str:
        """Set up an episode, and return its first observation."""
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._task = self.tasks.pick(seed, (options or {}).get("index"), self.np_random)
        return self.show(self.begin(self._task)), {"task_id": self._task.id}

    def show(self, observation: str) -> str:
        """Remember `observation` for `render`, and return it."""
        self._last_observation = observation
        return observation

    def render(self) -> Any:
        return self._last_observation if self.render_mode else None
