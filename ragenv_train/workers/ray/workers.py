"""Places the learner's ranks, the samplers and the environments on Ray, and calls them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ragenv.errors import Outage, RunError, UsageError, first_line
from ragenv.rollout import Episode, Reply, Request
from ragenv.rollout.state_manager import Task
from ragenv.runtime.threads import run_async
from ragenv.user.code import current_user_code
from ragenv_train.config.settings import RunSettings
from ragenv_train.play.environments import Environments
from ragenv_train.workers import WorkerLost, Workers
from ragenv_train.workers.ray.actors import EnvActor, LearnerActor, SamplerActor
from ragenv_train.workers.ray.connection import connected, import_ray
from ragenv_train.workers.ray.resources import Resources

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PASSED_ON = (UsageError, RunError, Outage, FloatingPointError, OSError)
_NO_ROOM = (
    "The cluster made no room for the workers within cluster.start_seconds. "
    "If it has room and is only slow to start them, raise that setting."
)
_CALLS_IN_FLIGHT = 1 << 17
_ANSWER_SECONDS = 10  # For an actor to close, or to show that it is alive.


class _RemoteSamplers:
    """Keeps each group on one sampler, whose cache then holds its prompt."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors

    async def sample(self, request: Request) -> Reply:
        actor = self._actors[request.affinity % len(self._actors)]
        reply: Reply = await _result(actor.sample.remote(request))
        return reply


class RayWorkers(Workers):
    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._needs = Resources.of(settings)
        self._home = None if settings.cluster.address else str(Path.home())
        self._learners: list[Any] = []
        self._samplers: list[Any] = []
        self._env_workers: list[Any] = []
        self._exit = contextlib.ExitStack()
        try:
            scratch = self._exit.enter_context(connected(settings.cluster.address, self._needs))
            _check_sendable(current_user_code().objects)
            run_async(self._start(scratch))
        except BaseException:
            self._stop()
            raise
        self.copies = [_RemoteSamplers([actor]) for actor in self._samplers]

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        shared = [import_ray().put(argument) for argument in args]
        first: T = (await self._all(a.run.remote(function, *shared) for a in self._learners))[0]
        return first

    async def play(
        self, envs: Environments, round_index: int, tasks: Mapping[int, Task]
    ) -> list[Episode]:
        """With environment workers, the groups are shared among them."""
        sampler = _RemoteSamplers(self._samplers)
        if not self._env_workers:
            return await envs.play(sampler, round_index, tasks)
        groups, parts = list(tasks.items()), len(self._env_workers)
        calls = [
            actor.play.remote(sampler, round_index, dict(groups[part::parts]))
            for part, actor in enumerate(self._env_workers)
        ]
        played = await asyncio.gather(*map(_result, calls))
        episodes = [episode for part in played for episode in part]
        return sorted(episodes, key=lambda episode: (episode.group, episode.member))

    async def _publish(self, version: int) -> None:
        stored, *_ = await self._all(actor.weights.remote(_store) for actor in self._learners)
        await self._all(actor.load.remote(stored, version) for actor in self._samplers)

    async def _sleep(self) -> None:
        await self._all(actor.sleep.remote() for actor in self._samplers)

    def _stop(self) -> None:
        if closing := [actor.close.remote() for actor in (*self._samplers, *self._env_workers)]:
            import_ray().wait(closing, num_returns=len(closing), timeout=_ANSWER_SECONDS)
        for actor in (*self._learners, *self._samplers, *self._env_workers):
            import_ray().kill(actor)
        self._learners, self._samplers, self._env_workers = [], [], []
        self._exit.close()

    async def _start(self, scratch: str | None) -> None:
        ray, settings, needs = import_ray(), self._settings, self._needs
        spread = "STRICT_SPREAD" if settings.cluster.workers_per_node else "PACK"
        group = ray.util.placement_group(needs.bundles(), strategy=spread)
        self._exit.callback(ray.util.remove_placement_group, group)
        if not group.wait(settings.cluster.start_seconds):
            raise UsageError(_NO_ROOM)

        def beside(rank: int) -> Any:
            strategies = ray.util.scheduling_strategies
            return strategies.PlacementGroupSchedulingStrategy(
                group, rank // needs.ranks_per_bundle
            )

        for rank in range(settings.cluster.workers):
            learner = self._actor(
                LearnerActor,
                num_cpus=1,
                num_gpus=needs.gpus_per_rank,
                scheduling_strategy=beside(rank),
            )
            self._learners.append(learner)
        ranks = await self._all(actor.info.remote() for actor in self._learners)
        for options in self._sampler_options([rank.gpus for rank in ranks], beside):
            sampler = self._actor(SamplerActor, max_concurrency=_CALLS_IN_FLIGHT, **options)
            self._samplers.append(sampler)
        for _ in range(settings.cluster.env_workers):
            self._env_workers.append(self._actor(EnvActor, num_cpus=1))
        asked = [actor.info.remote() for actor in (*self._samplers, *self._env_workers)]
        try:
            others = await asyncio.wait_for(self._all(asked), settings.cluster.start_seconds)
        except TimeoutError:
            raise UsageError(_NO_ROOM) from None
        logger.info("Worker processes: %s.", ", ".join(str(each.pid) for each in ranks + others))

        if scratch:  # A TCP store would listen on every interface.
            rendezvous = f"file://{scratch}/rendezvous"
        else:
            host = await self._learners[0].__ray_call__.remote(
                lambda _: import_ray().util.get_node_ip_address()
            )
            rendezvous = f"tcp://{host}:{ranks[0].free_port}"
        # vLLM measures the free memory when it starts, so it goes before the learner.
        await self._all(actor.start.remote(settings) for actor in self._samplers)
        await self._sleep()
        starts = [actor.start.remote(settings) for actor in self._env_workers]
        for rank, actor in enumerate(self._learners):
            starts.append(actor.start.remote(settings, rank, rendezvous))
        await self._all(starts)

    def _sampler_options(
        self, gpus_by_rank: Sequence[str], beside: Callable[[int], Any]
    ) -> list[dict[str, Any]]:
        """Ray's options for each sampler."""
        sampler, width = self._settings.sampler, self._settings.sampler.tensor_parallel
        if sampler.url:
            return [{"num_cpus": 0, "scheduling_strategy": beside(0)}]
        if sampler.replicas:
            return [
                {"num_cpus": 1, "num_gpus": self._needs.gpus_per_rank * width}
            ] * sampler.replicas
        samplers = []
        for rank in range(0, len(gpus_by_rank), width):
            options = {"num_cpus": 0, "scheduling_strategy": beside(rank)}
            if self._needs.gpus_per_rank:
                # It asks Ray for no GPU, and is shown those of the ranks that it lives beside.
                variables = {
                    "CUDA_VISIBLE_DEVICES": ",".join(gpus_by_rank[rank : rank + width]),
                    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
                }
                options["runtime_env"] = {"env_vars": variables}
            samplers.append(options)
        return samplers

    def _actor(self, kind: type, **options: Any) -> Any:
        actor_class = import_ray().remote(kind).options(**options)
        return actor_class.remote(str(Path.cwd()), self._home, current_user_code())

    async def _all(self, calls: Iterable[Any]) -> list[Any]:
        results = [asyncio.ensure_future(_result(call)) for call in calls]
        try:
            return await self._in_time(asyncio.gather(*results))
        except import_ray().exceptions.RayTaskError as error:
            # A rank's death may first show as another's broken connection.
            pings = [asyncio.ensure_future(_result(a.info.remote())) for a in self._learners]
            done, _ = await asyncio.wait(pings, timeout=_ANSWER_SECONDS)
            if any(isinstance(ping.exception(), WorkerLost) for ping in done):
                raise WorkerLost("A worker died.") from error
            raise
        finally:
            for result in results:
                result.cancel()

    async def _in_time(self, work: Awaitable[T]) -> T:
        seconds = self._settings.cluster.call_seconds
        try:
            return await asyncio.wait_for(work, seconds)
        except TimeoutError:
            raise WorkerLost(f"A worker took over cluster.call_seconds={seconds:g}.") from None


def _check_sendable(objects: dict[str, Any]) -> None:
    for name, thing in objects.items():
        try:
            import_ray().cloudpickle.dumps(thing)
        except Exception as error:  # An object may fail to pickle in any way.
            raise UsageError(
                f"{name} cannot be sent to the workers: {first_line(error)}. Put it in a file, "
                "and name it as file.py:name."
            ) from error


def _store(chunk: object) -> Any:
    return import_ray().put(chunk)


async def _result(call: Any) -> Any:
    errors = import_ray().exceptions
    try:
        return await call
    except errors.RayTaskError as error:
        if isinstance(error.cause, _PASSED_ON):
            raise error.cause from None
        raise
    except errors.RayError as error:
        raise WorkerLost(f"A worker died: {first_line(error)}") from error
