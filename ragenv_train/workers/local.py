"""The learner and one sampler, both in this process."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ragenv.rollout import Episode
from ragenv.rollout.state_manager import Task
from ragenv.runtime.threads import in_thread
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.networks import load_policy
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.weights import plain_weights
from ragenv_train.play.environments import Environments
from ragenv_train.samplers.replica import Replica, make_engine
from ragenv_train.workers import Workers

T = TypeVar("T")


class LocalWorkers(Workers):
    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        needs_copy = not settings.sampler_shares_weights
        policy = load_policy(settings.model, settings.seed)
        engine = make_engine(settings, lambda: policy, needs_copy)
        self.replica = Replica(engine)
        self.copies = [self.replica] if needs_copy else []
        try:
            engine.sleep()
            ranks = Ranks(torch.device(settings.model.device))
            self.learner = Learner(policy, settings, ranks)
        except BaseException:
            self._stop()
            raise

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        if self._samples_during_updates:
            return await in_thread(function, self.learner, *args)
        self.learner.move(offloaded=False)
        return function(self.learner, *args)

    def _is_idle_after(self, error: BaseException) -> bool:
        # Ctrl-C ends only the wait for the learner's thread.
        return not (self._samples_during_updates and isinstance(error, KeyboardInterrupt))

    async def play(
        self, envs: Environments, round_index: int, tasks: Mapping[int, Task]
    ) -> list[Episode]:
        return await envs.play(self.replica, round_index, tasks)

    async def _publish(self, version: int) -> None:
        self.learner.move(offloaded=bool(self._settings.update.offload))
        if self._settings.sampler_shares_gpu and self._settings.sampler.engine == "vllm":
            torch.cuda.empty_cache()  # vLLM wakes into memory that torch would otherwise hold.
        await self.replica.load(plain_weights(self.learner.networks.policy.model), version)

    async def _sleep(self) -> None:
        await self.replica.sleep()

    def _stop(self) -> None:
        self.replica.engine.close()
