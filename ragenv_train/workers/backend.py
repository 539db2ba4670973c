"""What is asked of the place where the learner and the samplers run."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from ragenv.errors import RunError
from ragenv.rollout import Episode, Sampler
from ragenv.rollout.state_manager import Task
from ragenv_train.play.environments import Environments

T = TypeVar("T")


class WorkerLost(RunError):
    """A process of the run died or hung. The run can go on from its last checkpoint."""


class Backend(Protocol):
    """The samplers give back their memory before the learner is built, and rest until a `publish`."""

    @property
    def copies(self) -> Sequence[Sampler]:
        """The samplers that have their own copy of the weights."""
        ...

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(learner, *args)` on every rank, and return the first rank's result."""
        ...

    def is_idle_after(self, error: BaseException) -> bool:
        """Whether every rank has left the call that `run` ended with this error."""
        return False

    async def play(
        self, envs: Environments, round_index: int, tasks: Mapping[int, Task]
    ) -> list[Episode]:
        """What `envs.play` gives with these samplers. Other processes may do the playing."""
        ...

    async def in_time(self, work: Awaitable[T]) -> T:
        """Wait for `work`. If it takes so long that a worker must be hanging, raise `WorkerLost`."""
        return await work

    async def publish(self, version: int) -> None:
        """Hand the samplers the learner's weights, and then offload those if that is asked for."""
        ...

    async def rest(self) -> None:
        """Have the samplers give back memory until the next `publish`."""
        ...

    def close(self) -> None: ...
