"""The learner and the samplers, as the trainer sees them; and both in this process."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from ragenv.rollout import Episode, Sampler
from ragenv.rollout.threads import in_thread
from ragenv_train.config.models import EngineSettings
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.networks import build_networks, load_policy
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.weights import plain_weights
from ragenv_train.player import Player
from ragenv_train.samplers.replica import Replica, make_engine

T = TypeVar("T")


class WorkerLost(RuntimeError):
    """A process of the run died or hung. The run can go on from its last checkpoint."""


class Workers(Protocol):
    @property
    def copies(self) -> Sequence[Sampler]:
        """The samplers that have weights of their own."""
        ...

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """`function(learner, *args)` on every rank, and the first one's result."""
        ...

    async def play(self, step: int) -> list[Episode]: ...

    async def publish(self, version: int) -> None:
        """Hand the samplers the learner's weights, and then offload those if that is asked for."""
        ...

    async def rest(self) -> None:
        """Have the samplers give back memory until the next `publish`."""
        ...

    def close(self) -> None: ...


class LocalWorkers:
    def __init__(self, settings: RunSettings, player: Player) -> None:
        self._player, self._overlaps = player, bool(settings.sampler.staleness)
        self._offloads = settings.update.offload
        self._policy = policy = load_policy(settings)
        shared = settings.sampler.engine == "torch" and settings.model.dtype == "float32"
        shared &= not (settings.lora.rank or self._overlaps or self._offloads)
        self.replica = Replica(
            make_engine(settings.part(EngineSettings), lambda: policy, own_weights=not shared)
        )
        self.copies = [] if shared else [self.replica]
        try:
            ranks = Ranks(torch.device(settings.model.device))
            self.learner = Learner(build_networks(policy, settings, ranks), settings, ranks)
        except BaseException:
            self.close()
            raise

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        if self._overlaps:
            return await in_thread(function, self.learner, *args)
        self.learner.move(offloaded=False)
        return function(self.learner, *args)

    async def play(self, step: int) -> list[Episode]:
        return await self._player.play(self.replica, step)

    async def publish(self, version: int) -> None:
        self.learner.move(self._offloads)
        if self.learner.ranks.device.type == "cuda":
            torch.cuda.empty_cache()  # vLLM wakes into memory that torch would otherwise hold.
        await self.replica.load(plain_weights(self._policy.model), version)

    async def rest(self) -> None:
        await self.replica.rest()

    def close(self) -> None:
        self.replica.engine.close()
