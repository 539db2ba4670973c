"""Keeps one environment's held-out tasks out of another environment's training."""

from collections.abc import Mapping
from dataclasses import dataclass

from ragenv.errors import UsageError
from ragenv.evaluation.held_out import HeldOut
from ragenv.rollout import Episode, Sampler
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.state_manager import Task
from ragenv_train.sources.tasks import Player

_MOST_TRIES = 10_000


@dataclass(frozen=True)
class AvoidingHeldOut(Player):
    """Plays the next seed's task in place of one that any tag holds out."""

    inner: Player
    pools: Mapping[str, EnvPool]
    held_out: HeldOut

    async def play(self, sampler: Sampler, step: int, tasks: Mapping[int, Task]) -> list[Episode]:
        allowed = {group: self._first_allowed(*task) for group, task in tasks.items()}
        return await self.inner.play(sampler, step, allowed)

    def _first_allowed(self, tag: str, first_seed: int) -> Task:
        pool = self.pools[tag]
        if not (pool.takes_split and pool.has_splits):
            return tag, first_seed
        for seed in range(first_seed, first_seed + (pool.task_count or _MOST_TRIES)):
            task_id, _ = pool.peek(seed)
            if not self.held_out.has_id(task_id):
                return tag, seed
        raise UsageError(f"Each training task of {tag} is held out by another entry of envs.")
