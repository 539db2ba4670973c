"""`ragenv/Bandit-v0`."""

from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from ragenv.envs.base import Step, TaskEnv
from ragenv.splits import Split, task_id
from ragenv.tasks.sources import Listed
from ragenv.validation import Settings


class BanditOptions(Settings):
    low_arm: str = Field(default="Phoenix", pattern=r"^\S(.*\S)?$")
    """This names the arm that pays less on average."""
    high_arm: str = Field(default="Dragon", pattern=r"^\S(.*\S)?$")
    """This names the arm that pays more on average."""
    low_reward: float = 0.1
    """The low arm always pays this reward."""
    high_reward: float = 1.0
    """The high arm pays either this reward or 0."""
    high_chance: float = Field(default=0.25, gt=0, le=1)
    """The high arm pays `high_reward` with this probability."""

    @model_validator(mode="after")
    def _arms_differ(self) -> Self:
        if self.low_arm.lower() == self.high_arm.lower():
            raise ValueError("low_arm and high_arm need different names.")
        if self.low_reward >= self.high_reward * self.high_chance:
            raise ValueError("high_reward times high_chance must be above low_reward.")
        return self


class ArmOrder(NamedTuple):
    id: str
    arms: tuple[str, str]


class BanditEnv(TaskEnv[ArmOrder]):
    """Pull one of two arms. Its two tasks, the two orders of the names, are in every split."""

    has_splits = False

    def __init__(
        self, *, split: Split | None = None, render_mode: str | None = None, **options: Any
    ) -> None:
        super().__init__(split, render_mode)
        self._options = settings = BanditOptions.parse(options)
        arms = (settings.low_arm, settings.high_arm)
        orders = [ArmOrder(task_id("\n".join(order)), order) for order in (arms, arms[::-1])]
        self.tasks = Listed(orders)
        self.instructions = (
            "Pull one of two arms. One pays more than the other on average, and its name is the "
            "only clue."
        )

    def begin(self, task: ArmOrder) -> str:
        self.actions = task.arms
        self._pulled = ""
        return f"The arms are {task.arms[0]} and {task.arms[1]}."

    def step(self, action: str) -> Step:
        name = str(action).strip().lower()
        arm = next((arm for arm in self.task.arms if arm.lower() == name), None)
        reward = 0.0
        effective = arm is not None and not self._pulled
        if self._pulled:
            observation = "The game is over."
        elif arm is None:
            observation = "There is no such arm."
        else:
            self._pulled = arm
            reward = self._payout(arm)
            observation = f"{arm} paid {reward:g}."
        won = self._pulled == self._options.high_arm
        info = {"success": won, "valid": arm is not None, "effective": effective}
        return self.show(observation), reward, bool(self._pulled), False, info

    def _payout(self, arm: str) -> float:
        if arm == self._options.low_arm:
            return self._options.low_reward
        pays = self.np_random.random() < self._options.high_chance
        return self._options.high_reward * float(pays)

    def solve(self) -> list[str] | None:
        return None if self._pulled else [self._options.high_arm]
