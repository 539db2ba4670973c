"""The learner and the samplers, wherever they run, behind plain blocking calls.

`local.py` runs them in this process, and `ray/` in several.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ragenv.errors import RunError
from ragenv.rollout import Episode, Sampler
from ragenv.rollout.state_manager import Task
from ragenv.runtime.threads import EventLoop
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.learner import Learner
from ragenv_train.models.probe import probe_in_fp32
from ragenv_train.play.environments import Environments
from ragenv_train.samplers.sync_check import SyncCheck

T = TypeVar("T")


class WorkerLost(RunError):
    """A process of the run died or hung. The run can go on from its last checkpoint."""


class Workers(ABC):
    """Owns the run's event loop. Episodes advance only while one of these methods is waiting.

    The samplers give back their memory before the learner is built, and sleep until a `publish`.
    """

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._samples_during_updates = bool(settings.sampler.staleness)
        self._check_sync = SyncCheck(settings.model)
        self._loop = EventLoop()
        self._version = 0
        self._samplers_are_ready = False
        self.copies: Sequence[Sampler] = []
        """The samplers that have their own copy of the weights."""
        self.can_save = True
        """False once a call has failed that some rank or thread may still be inside."""

    def close(self) -> None:
        try:
            self._loop.close()
        finally:
            self._stop()

    def wait_for_episodes(self, work: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Wake the samplers if they sleep, and await `work(*args)`, which calls `play`."""
        if not self._samplers_are_ready:
            self.publish(self._version)
        return self._loop.run(self._in_time(work(*args)))

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(learner, *args)` on every rank, and return the first rank's result."""
        if self._settings.sampler_shares_gpu or self._settings.update.offload:
            self.sleep_samplers()  # Any call may need the memory that they hold.
        try:
            return self._loop.run(self._run(function, *args))
        except BaseException as error:
            if self._loop.was_abandoned or not self._is_idle_after(error):
                self.can_save = False
            raise

    def sleep_samplers(self) -> None:
        """Have the samplers give their memory to the learner, unless they are playing ahead."""
        if self._samplers_are_ready and not self._samples_during_updates:
            self._loop.run(self._sleep())
            self._samplers_are_ready = False

    def clear_caches(self) -> None:
        """Have the next episodes start from empty caches, as they would in a resumed run.

        Cached states were rounded in another batch. That matters only where a run repeats bit for bit.
        """
        if self._settings.model.device == "cpu" and self._settings.sampler.engine == "torch":
            self.sleep_samplers()

    def publish(self, version: int) -> None:
        """Give the samplers the learner's weights. Their replies are marked with `version`."""
        expected = self.run(_probe) if self.copies else None
        self._loop.run(self._publish(version))
        if expected is not None:
            self._loop.run(self._check_sync(self.copies, expected))
        self._version = version
        self._samplers_are_ready = True

    @abstractmethod
    async def play(
        self, envs: Environments, round_index: int, tasks: Mapping[int, Task]
    ) -> list[Episode]:
        """What `envs.play` gives with these samplers. Other processes may do the playing."""

    @abstractmethod
    async def _run(self, function: Callable[..., T], *args: Any) -> T: ...

    @abstractmethod
    async def _publish(self, version: int) -> None:
        """Hand the samplers the learner's weights, and offload those if that is asked for."""

    @abstractmethod
    async def _sleep(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def _is_idle_after(self, error: BaseException) -> bool:
        """Whether every rank has left the call that `_run` ended with this error."""
        return False

    async def _in_time(self, work: Awaitable[T]) -> T:
        """Wait for `work`. If it takes so long that a worker must be hanging, raise `WorkerLost`."""
        return await work


def _probe(learner: Learner) -> NDArray[np.float32]:
    return probe_in_fp32(learner.networks.policy)
