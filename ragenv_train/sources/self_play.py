"""Self-play, in which the policy takes every seat of a game, and each seat has its own baseline.

Each seat's episodes are a group of their own. Taken together, the seats' rewards would cancel out.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ragenv.rollout import Episode, Sampler
from ragenv.rollout.episode import with_added
from ragenv.rollout.state_manager import Task
from ragenv_train.sources import Source
from ragenv_train.sources.tasks import Player
from ragenv_train.sources.wrappers import Wrapper


@dataclass(frozen=True)
class Seated(Player):
    """A task with two seats gives two groups, so only every second task of its tag is played."""

    inner: Player
    seats: Mapping[str, int]

    async def play(self, sampler: Sampler, step: int, tasks: Mapping[int, Task]) -> list[Episode]:
        kept: dict[int, Task] = {}
        offered: Counter[str] = Counter()
        group = min(tasks)
        for tag, env_seed in tasks.values():
            if offered[tag] % self.seats[tag] == 0:
                kept[group] = (tag, env_seed)
                group += self.seats[tag]
            offered[tag] += 1
        return await self.inner.play(sampler, step, kept)


class SeatBaselines(Wrapper):
    """Takes a running mean of its seat's scores off each score (SPIRAL, arXiv 2506.24119).

    All the episodes of a step get the mean from before that step, so that their order is no matter.
    """

    def __init__(self, inner: Source, seats: Mapping[str, int], decay: float) -> None:
        super().__init__(inner)
        self._tags = {tag for tag, count in seats.items() if count > 1}
        self._decay = decay
        self._means: dict[str, float] = {}

    async def play(self, sampler: Sampler, step: int) -> list[Episode]:
        episodes = await self.inner.play(sampler, step)
        before = dict(self._means)
        for index, episode in enumerate(episodes):
            if episode.tag not in self._tags or not episode.trainable:
                continue
            role = f"{episode.tag}/{episode.seat}"
            mean = self._means.get(role, 0.0)
            self._means[role] = self._decay * mean + (1 - self._decay) * episode.score
            last = with_added(episode.turns[-1], penalty=-before.get(role, 0.0))
            episodes[index] = replace(episode, turns=(*episode.turns[:-1], last))
        return episodes

    def position(self) -> dict[str, Any]:
        return super().position() | {"seat_means": dict(self._means)}

    def restore(self, position: dict[str, Any]) -> None:
        super().restore(position)
        self._means = dict(position.get("seat_means", {}))
