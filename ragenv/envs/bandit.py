"""`ragenv/Bandit-v0`."""

from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from ragenv.envs.base import Step, TaskEnv
from ragenv.splits import Split, task_id
from ragenv.tasks.sources import Listed
from ragenv.validation import Settings


class BanditOptions(Settings):
    low_arm: str = Field(default="Phoenix", pattern=r"^\S(.*\S)?$")
    """The name of the arm that pays less on average."""
    high_arm: str = Field(default="Dragon", pattern=r"^\S(.*\S)?$")
    """The name of the arm that pays more on average."""
    low_reward: float = 0.1
    """What the low arm always pays."""
    high_reward: float = 1.0
    """What the high arm pays when it pays."""
    high_chance: float = Field(default=0.25, gt=0, le=1)
    """The chance that the high arm pays."""

    @model_validator(mode="after")
    def _arms_differ(self) -> Self:
        if self.low_arm.lower() == self.high_arm.lower():
            raise ValueError("low_arm and high_arm need different names.")
        if self.low_reward >= self.high_reward * self.high_chance:
            raise ValueError("high_reward times high_chance must be above low_reward.")
        return self


class Order(NamedTuple):
    id: str
    arms: tuple[str, str]


class BanditEnv(TaskEnv[Order]):
    """Pull one of two arms. Its two tasks, the two orders of the names, are in every split."""

    has_splits = False

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        super().__init__(split, render_mode)
        self._options = settings = BanditOptions.parse(options)
        arms = (settings.low_arm, settings.high_arm)
        self.tasks = Listed([Order(task_id("\n".join(o)), o) for o in (arms, arms[::-1])])
        self.instructions = (
            "Pull one of two arms. One pays more than the other on average, and its name is the "
            "only clue."
        )

    def begin(self, task: Order) -> str:
        self.actions, self._pulled = task.arms, ""
        return f"The arms are {task.arms[0]} and {task.arms[1]}."

    def step(self, action: str) -> Step:
        settings, name = self._options, str(action).strip().lower()
        arm = next((arm for arm in self.task.arms if arm.lower() == name), None)
        reward, observation = 0.0, "The game is over." if self._pulled else "There is no such arm."
        effective = bool(arm and not self._pulled)
        if arm and effective:
            self._pulled, reward = arm, settings.low_reward
            if arm == settings.high_arm:
                reward = settings.high_reward * (self.np_random.random() < settings.high_chance)
            observation = f"{arm} paid {reward:g}."
        won = self._pulled == settings.high_arm
        info = {"success": won, "valid": arm is not None, "effective": effective}
        return self.show(observation), reward, bool(self._pulled), False, info

    def solve(self) -> list[str] | None:
        return None if self._pulled else [self._options.high_arm]
