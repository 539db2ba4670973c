"""`ragenv/Bandit-v0`."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from ragenv.config.validation import Unless
from ragenv.core import StepResult
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.splits import Split, task_id
from ragenv.tasks.task_sets import Listed


class BanditOptions(EnvOptions):
    low_arm: Annotated[str, Unless("arm_pairs")] = Field(default="Phoenix", pattern=r"^\S(.*\S)?$")
    """This names the arm that pays less on average."""
    high_arm: Annotated[str, Unless("arm_pairs")] = Field(default="Dragon", pattern=r"^\S(.*\S)?$")
    """This names the arm that pays more on average."""
    arm_pairs: tuple[tuple[str, str], ...] = ()
    """Several pairs of names, each with its low arm first, in place of `low_arm` and `high_arm`."""
    low_reward: float = 0.1
    """The low arm always pays this reward."""
    high_reward: float = 1.0
    """The high arm pays either this reward or 0."""
    high_chance: float = Field(default=0.25, gt=0, le=1)
    """The high arm pays `high_reward` with this probability."""

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]:
        return self.arm_pairs or ((self.low_arm, self.high_arm),)

    @model_validator(mode="after")
    def _arms_differ(self) -> Self:
        for low, high in self.pairs:
            if low.lower() == high.lower() or not (low.strip() and high.strip()):
                raise ValueError("low_arm and high_arm need different names.")
        if self.low_reward >= self.high_reward * self.high_chance:
            raise ValueError("high_reward times high_chance must be above low_reward.")
        return self


class ArmOrder(NamedTuple):
    id: str
    arms: tuple[str, str]
    high_arm: str


class BanditEnv(TaskEnv[ArmOrder]):
    """Pull one of two arms. Its tasks, the two orders of each pair of names, are in every split."""

    has_splits = False

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = BanditOptions.parse(options)
        orders = [
            ArmOrder(task_id("\n".join(order)), order, high)
            for low, high in settings.pairs
            for order in ((low, high), (high, low))
        ]
        self.tasks = Listed(orders)
        self.instructions = (
            "Pull one of two arms. One pays more than the other on average, and its name is the "
            "only clue."
        )

    def begin(self, task: ArmOrder) -> str:
        self.actions = task.arms
        return f"The arms are {task.arms[0]} and {task.arms[1]}."

    def play(self, action: str) -> StepResult:
        arm = next((arm for arm in self.task.arms if arm.lower() == action.strip().lower()), None)
        valid = arm is not None
        info = {"success": arm == self.task.high_arm, "valid": valid, "effective": valid}
        if arm is None:
            return "There is no such arm.", 0.0, False, False, info
        reward = self._payout(arm)
        return f"{arm} paid {reward:g}.", reward, True, False, info

    def _payout(self, arm: str) -> float:
        if arm != self.task.high_arm:
            return self._options.low_reward
        pays = self.np_random.random() < self._options.high_chance
        return self._options.high_reward * float(pays)

    def solve(self) -> list[str] | None:
        return None if self.is_over else [self.task.high_arm]
