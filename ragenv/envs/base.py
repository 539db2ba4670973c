"""The base class of the built-in environments."""

import functools
from typing import Any, Generic, Self, TypeVar

from gymnasium.error import ResetNeeded
from pydantic import model_validator

from ragenv.config.validation import Settings
from ragenv.core import Observation, StepResult, TextEnv
from ragenv.errors import UsageError
from ragenv.splits import SPLITS, Split
from ragenv.tasks.task_sets import HasId, TaskSet

T = TypeVar("T", bound=HasId)


class EnvOptions(Settings):
    """An environment's options. Changing one whose `Needs` or `Unless` leaves it no effect is an error."""

    @model_validator(mode="after")
    def _all_have_effect(self) -> Self:
        fields = type(self).model_fields
        changed = [name for name, value in self if value != fields[name].default]
        if mistake := next(self.without_effect(changed), None):
            raise ValueError(mistake)
        return self


class TaskEnv(TextEnv, Generic[T]):
    """Plays one of its `tasks` in each episode. A subclass writes `set_up`, `begin` and `play`.

    This class counts the steps, and ignores any action after the end of the episode.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012
    tasks: TaskSet[T]
    max_steps: int | None = None
    """An episode is truncated after this many steps."""
    is_over = False

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        super().__init__()
        if split not in (None, *SPLITS):
            raise UsageError(f"split={split!r}: choose train, val or test.")
        modes = self.metadata["render_modes"]
        if render_mode not in (None, *modes):
            raise UsageError(f"render_mode={render_mode!r}: choose {' or '.join(modes)}.")
        self.render_mode = render_mode
        self._task: T | None = None
        self._observation: Observation = ""
        self.set_up(options, split)

    @property
    def task(self) -> T:
        if self._task is None:
            raise ResetNeeded("Call reset() before playing.")
        return self._task

    @functools.cached_property  # Unlike a plain property, it lets a subclass assign to it.
    def task_count(self) -> int | None:  # type: ignore[override]
        return self.tasks.count

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        """Check the options, and set `tasks` to those of the split."""
        raise NotImplementedError

    def begin(self, task: T) -> Observation:
        """Set up an episode, and return its first observation."""
        raise NotImplementedError

    def play(self, action: str) -> StepResult:
        """Apply one action to an episode that is still running. `info` must hold `success`."""
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._task = self.tasks.pick(seed, (options or {}).get("index"), self.np_random)
        self._observation = self.begin(self._task)
        self._steps, self._success, self.is_over = 0, False, False
        return self._observation, {"task_id": self._task.id}

    def step(self, action: str) -> StepResult:
        if self._task is None:
            raise ResetNeeded("Call reset() before playing.")
        if self.is_over:
            return self._observation, 0.0, True, False, {"success": self._success}
        self._observation, reward, terminated, truncated, info = self.play(str(action))
        self._steps += 1
        truncated = not terminated and (truncated or self._steps == self.max_steps)
        if terminated or truncated:
            self._success, self.is_over = info["success"], True
            self.end_episode()
        return self._observation, reward, terminated, truncated, info

    def render(self) -> Any:
        if not self.render_mode:
            return None
        return (
            self._observation if isinstance(self._observation, str) else self._observation["text"]
        )
