"""Has a judge score the episodes of another player."""

from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass

from ragenv.config.settings import JudgeSettings
from ragenv.evaluation.judge import Judge
from ragenv.rollout import Episode, Sampler
from ragenv.rollout.state_manager import Task
from ragenv_train.sources.tasks import Player


@dataclass(frozen=True)
class Judged(Player):
    inner: Player
    settings: JudgeSettings
    in_groups: bool

    async def play(self, sampler: Sampler, step: int, tasks: Mapping[int, Task]) -> list[Episode]:
        async with aclosing(Judge(self.settings)) as judge:
            return await judge.score(await self.inner.play(sampler, step, tasks), self.in_groups)
