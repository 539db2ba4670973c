"""DAPO's soft penalty for replies that come near their limit (arXiv 2503.14476)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ragenv.rollout import Episode, Sampler, Turn
from ragenv.rollout.episode import with_added
from ragenv.rollout.state_manager import Task
from ragenv_train.config.sources import OverlongSettings
from ragenv_train.sources.tasks import Player


@dataclass(frozen=True)
class OverlongPenalised(Player):
    inner: Player
    settings: OverlongSettings
    limits: Mapping[str, int]
    """The most tokens in a reply, for each tag."""

    async def play(self, sampler: Sampler, step: int, tasks: Mapping[int, Task]) -> list[Episode]:
        return [
            replace(each, turns=tuple(self._penalised(turn, each.tag) for turn in each.turns))
            for each in await self.inner.play(sampler, step, tasks)
        ]

    def _penalised(self, turn: Turn, tag: str) -> Turn:
        buffer = self.settings.buffer
        excess = len(turn.reply.ids) - (self.limits[tag] - buffer)
        if excess <= 0:
            return turn
        return with_added(turn, penalty=-self.settings.penalty * excess / buffer)
