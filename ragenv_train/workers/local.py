"""The learner and one sampler, both in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ragenv.rollout import Episode, Sampler
from ragenv.rollout.state_manager import Task
from ragenv.runtime.threads import in_thread
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.networks import load_policy
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.weights import plain_weights
from ragenv_train.play.environments import Environments
from ragenv_train.samplers.replica import Replica, make_engine
from ragenv_train.workers.backend import Backend

T = TypeVar("T")


class LocalBackend(Backend):
    def __init__(self, settings: RunSettings) -> None:
        self._samples_during_updates = bool(settings.sampler.staleness)
        self._offloads = bool(settings.update.offload)
        self._shares_gpu_with_vllm = (
            settings.sampler_shares_gpu and settings.sampler.engine == "vllm"
        )
        self._needs_copy = not settings.sampler_shares_weights
        policy = load_policy(settings.model, settings.seed)
        engine = make_engine(settings, lambda: policy, self._needs_copy)
        self.replica = Replica(engine)
        try:
            engine.rest()
            ranks = Ranks(torch.device(settings.model.device))
            self.learner = Learner(policy, settings, ranks)
        except BaseException:
            self.close()
            raise

    @property
    def copies(self) -> Sequence[Sampler]:
        return [self.replica] if self._needs_copy else []

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        if self._samples_during_updates:
            return await in_thread(function, self.learner, *args)
        self.learner.move(offloaded=False)
        return function(self.learner, *args)

    def is_idle_after(self, error: BaseException) -> bool:
        # Ctrl-C ends only the wait for the learner's thread.
        return not (self._samples_during_updates and isinstance(error, KeyboardInterrupt))

    async def play(
        self, envs: Environments, round_index: int, tasks: Mapping[int, Task]
    ) -> list[Episode]:
        return await envs.play(self.replica, round_index, tasks)

    async def publish(self, version: int) -> None:
        self.learner.move(self._offloads)
        if self._shares_gpu_with_vllm:
            torch.cuda.empty_cache()  # vLLM wakes into memory that torch would otherwise hold.
        await self.replica.load(plain_weights(self.learner.networks.policy.model), version)

    async def rest(self) -> None:
        await self.replica.rest()

    def close(self) -> None:
        self.replica.engine.close()
