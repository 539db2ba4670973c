"""What is asked of the place where the learner and the samplers run."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from ragenv.errors import RunError
from ragenv.rollout import Episode, Sampler
from ragenv_train.sources import Source
from ragenv_train.sources.environments import EnvPlayer
from ragenv_train.sources.tasks import Player

T = TypeVar("T")


class WorkerLost(RunError):
    """A process of the run died or hung. The run can go on from its last checkpoint."""


class Backend(Protocol):
    """Its samplers rest from the start, before the learner takes any memory, until a `publish`."""

    @property
    def copies(self) -> Sequence[Sampler]:
        """The samplers that have their own copy of the weights."""
        ...

    def distribute(self, player: EnvPlayer) -> Player:
        """`player`, or one that plays the same episodes in other processes."""
        return player

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(learner, *args)` on every rank, and return the first rank's result."""
        ...

    def is_idle_after(self, error: BaseException) -> bool:
        """Whether every rank has left the call that `run` ended with this error."""
        return False

    async def play(self, source: Source, step: int) -> list[Episode]: ...

    async def publish(self, version: int) -> None:
        """Hand the samplers the learner's weights, and then offload those if that is asked for."""
        ...

    async def rest(self) -> None:
        """Have the samplers give back memory until the next `publish`."""
        ...

    def close(self) -> None: ...
