"""The learner and the samplers, wherever they run, behind plain blocking calls."""

from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ragenv.runtime.threads import EventLoop
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.learner import Learner
from ragenv_train.models.probe import probe_in_fp32
from ragenv_train.samplers.sync_check import SyncCheck
from ragenv_train.workers.backend import Backend
from ragenv_train.workers.local import LocalBackend

T = TypeVar("T")


class Workers:
    """Owns the run's event loop. Episodes advance only while one of these methods is waiting."""

    def __init__(self, settings: RunSettings) -> None:
        model, sampler = settings.model, settings.sampler
        self.backend = _start_backend(settings)
        self._samples_during_updates = bool(sampler.staleness)
        shares_gpu = model.device == "cuda" and not (sampler.replicas or sampler.url)
        self._takes_turns = shares_gpu or settings.update.offload
        self._is_repeatable = model.device == "cpu" and sampler.engine == "torch"
        self._check_sync = SyncCheck(model)
        self._loop = EventLoop()
        self._version = 0
        self._samplers_are_ready = False
        self.can_save = True
        """False once a call has failed that some rank or thread may still be inside."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._loop.close()
        finally:
            self.backend.close()

    def wait_for_episodes(self, play: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Wake the samplers if they rest, and await `play(*args)`, which calls `backend.play`."""
        if not self._samplers_are_ready:
            self.publish(self._version)
        return self._loop.run(self.backend.in_time(play(*args)))

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(learner, *args)` on every rank, and return the first rank's result."""
        if self._takes_turns:  # Any call may need the memory that the samplers hold.
            self.sleep_samplers()
        try:
            return self._loop.run(self.backend.run(function, *args))
        except BaseException as error:
            is_idle = self.backend.is_idle_after(error) and not self._loop.was_abandoned
            self.can_save = self.can_save and is_idle
            raise

    def sleep_samplers(self) -> None:
        """Have the samplers give their memory to the learner, unless they are playing ahead."""
        if self._samplers_are_ready and not self._samples_during_updates:
            self._loop.run(self.backend.rest())
            self._samplers_are_ready = False

    def clear_caches(self) -> None:
        """Have the next episodes start from empty caches, as they would in a resumed run.

        Cached states were rounded in another batch. That matters only where a run repeats bit for bit.
        """
        if self._is_repeatable:
            self.sleep_samplers()

    def publish(self, version: int) -> None:
        """Give the samplers the learner's weights. Their replies are marked with `version`."""
        expected = self.run(_probe) if self.backend.copies else None
        self._loop.run(self.backend.publish(version))
        if expected is not None:
            self._loop.run(self._check_sync(self.backend.copies, expected))
        self._version = version
        self._samplers_are_ready = True


def _start_backend(settings: RunSettings) -> Backend:
    if not settings.uses_ray:
        return LocalBackend(settings)
    from ragenv_train.workers.ray.backend import RayBackend

    return RayBackend(settings)


def _probe(learner: Learner) -> NDArray[np.float32]:
    return probe_in_fp32(learner.networks.policy)
