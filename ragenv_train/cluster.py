"""Places the learner's ranks, the samplers and the players on Ray. It is the only importer of Ray."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ragenv.errors import Outage, RunError, UsageError, first_line, require
from ragenv.rollout import Episode, Reply, Request
from ragenv_train.actors import LearnerActor, PlayerActor, SamplerActor
from ragenv_train.config.settings import RunSettings
from ragenv_train.placement import Needs, check_reachable, private_environment
from ragenv_train.player import Player
from ragenv_train.workers import WorkerLost

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PASSED_ON = (UsageError, RunError, Outage, WorkerLost, FloatingPointError, OSError)
_NO_ROOM = "The cluster made no room for the workers within cluster.start_seconds."
_CALLS_IN_FLIGHT = 1 << 17
_GOODBYE_SECONDS = 10


def _ray() -> Any:
    return require("ray", "ray")


class _Routed:
    """Keeps each group on one sampler, whose cache then holds its prompt."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors

    async def sample(self, request: Request) -> Reply:
        actor = self._actors[request.affinity % len(self._actors)]
        reply: Reply = await _result(actor.sample.remote(request))
        return reply


class RayWorkers:
    def __init__(self, settings: RunSettings, player: Player) -> None:
        self._settings, self._player, self._needs = settings, player, Needs.of(settings)
        self._learners: list[Any] = []
        self._samplers: list[Any] = []
        self._players: list[Any] = []
        self._exit = contextlib.ExitStack()
        try:
            self._connect()
            asyncio.run(self._start())
        except BaseException:
            self.close()
            raise
        self.copies = [_Routed([actor]) for actor in self._samplers]

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        shared = [_ray().put(argument) for argument in args]
        first: T = (await self._all(a.run.remote(function, *shared) for a in self._learners))[0]
        return first

    async def play(self, step: int) -> list[Episode]:
        if not self._players:
            return await self._in_time(self._player.play(_Routed(self._samplers), step))
        count = len(self._players)
        parts = await self._all(a.play.remote(step, n, count) for n, a in enumerate(self._players))
        return sorted((e for part in parts for e in part), key=lambda e: (e.group, e.member))

    async def publish(self, version: int) -> None:
        stored, *_ = await self._all(actor.weights.remote(_store) for actor in self._learners)
        await self._all(actor.load.remote(stored, version) for actor in self._samplers)

    async def rest(self) -> None:
        await self._all(actor.rest.remote() for actor in self._samplers)

    def close(self) -> None:
        if goodbyes := [actor.close.remote() for actor in (*self._samplers, *self._players)]:
            _ray().wait(goodbyes, num_returns=len(goodbyes), timeout=_GOODBYE_SECONDS)
        for actor in (*self._learners, *self._samplers, *self._players):
            _ray().kill(actor)
        self._learners, self._samplers, self._players = [], [], []
        self._exit.close()

    def _connect(self) -> None:
        address, self._home = self._settings.cluster.address, None
        options: dict[str, Any] = {"logging_level": logging.ERROR}
        if address:
            check_reachable(address)
        else:
            self._needs.check_this_machine()
            self._home = str(Path.home())
            self._scratch = self._exit.enter_context(private_environment(self._needs))
            options |= {"num_cpus": self._needs.cpus, "num_gpus": self._needs.gpus}
            options |= {"include_dashboard": False, "object_store_memory": self._needs.store_bytes}
        ray = _ray()  # Only now: it reads some of its variables on import.
        self._exit.callback(ray.shutdown)
        try:
            ray.init(address=address or "local", **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"Cannot join a Ray cluster at {address or 'local'}: {first_line(error)}"
            ) from error
        if self._home:
            os.environ["HOME"] = self._home
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._needs.check_cluster(nodes)

    async def _start(self) -> None:
        ray, settings, needs = _ray(), self._settings, self._needs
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
            own = {
                "num_cpus": 1,
                "num_gpus": needs.gpus_per_rank,
                "scheduling_strategy": beside(rank),
            }
            self._learners.append(self._actor(LearnerActor, **own))
        places = await self._all(actor.whereabouts.remote() for actor in self._learners)
        self._place_samplers([gpus for _, gpus, _ in places], beside)
        for _ in range(settings.cluster.env_workers):
            self._players.append(self._actor(PlayerActor, num_cpus=1))
        asked = [actor.whereabouts.remote() for actor in (*self._samplers, *self._players)]
        try:
            others = await asyncio.wait_for(self._all(asked), settings.cluster.start_seconds)
        except TimeoutError:
            raise UsageError(_NO_ROOM) from None
        logger.info("Worker processes: %s.", ", ".join(str(pid) for pid, *_ in (*places, *others)))
        if self._home:  # A TCP store would listen on every interface.
            meeting_point = f"file://{self._scratch}/rendezvous"
        else:
            host = await self._learners[0].__ray_call__.remote(
                lambda _: _ray().util.get_node_ip_address()
            )
            meeting_point = f"tcp://{host}:{places[0][2]}"
        # vLLM measures the free memory when it starts, so it goes before the learner.
        await self._all(actor.start.remote(settings) for actor in self._samplers)
        await self._all(
            [
                actor.start.remote(settings, n, meeting_point)
                for n, actor in enumerate(self._learners)
            ]
            + [actor.start.remote(settings, _Routed(self._samplers)) for actor in self._players]
        )

    def _place_samplers(self, gpus: Sequence[str], beside: Callable[[int], Any]) -> None:
        sampler, width = self._settings.sampler, self._settings.sampler.tensor_parallel
        many = {"max_concurrency": _CALLS_IN_FLIGHT}
        if sampler.url:
            self._samplers.append(
                self._actor(SamplerActor, num_cpus=0, scheduling_strategy=beside(0), **many)
            )
        for _ in range(sampler.replicas):
            own = {"num_cpus": 1, "num_gpus": self._needs.gpus_per_rank * width}
            self._samplers.append(self._actor(SamplerActor, **own, **many))
        for rank in () if self._samplers else range(0, len(gpus), width):
            # It asks Ray for no GPU, and is shown those of the ranks that it lives beside.
            shown = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[rank : rank + width])}
            shown["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
            borrowed = {"runtime_env": {"env_vars": shown}} if self._needs.gpus_per_rank else {}
            self._samplers.append(
                self._actor(
                    SamplerActor, num_cpus=0, scheduling_strategy=beside(rank), **borrowed, **many
                )
            )

    def _actor(self, kind: type, **options: Any) -> Any:
        return _ray().remote(kind).options(**options).remote(str(Path.cwd()), self._home)

    async def _all(self, calls: Iterable[Any]) -> list[Any]:
        results = [asyncio.ensure_future(_result(call)) for call in calls]
        try:
            return await self._in_time(asyncio.gather(*results))
        except _ray().exceptions.RayTaskError as error:
            # A rank's death may first show as another's broken connection.
            pings = [asyncio.ensure_future(_result(a.whereabouts.remote())) for a in self._learners]
            done, _ = await asyncio.wait(pings, timeout=_GOODBYE_SECONDS)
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


def _store(chunk: object) -> Any:
    return _ray().put(chunk)


async def _result(call: Any) -> Any:
    errors = _ray().exceptions
    try:
        return await call
    except errors.RayTaskError as error:
        if isinstance(error.cause, _PASSED_ON):
            raise error.cause from None
        raise
    except errors.RayError as error:
        raise WorkerLost(f"A worker died: {first_line(error)}") from error
