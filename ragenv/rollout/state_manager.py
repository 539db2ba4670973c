"""Decides which tasks are played: groups of identical seeded instances, step by step."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from ragenv.config import EnvSettings, StreamSettings, TurnSettings
from ragenv.errors import UsageError, suggest
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.pool import EnvPool
from ragenv.splits import Split

logger = logging.getLogger(__name__)

SEEDS_PER_RUN = 1 << 32

_MAX_THREADS = 256
_REPEATS_BEFORE_GIVING_UP = 500


class EnvStateManager:
    """One stream of tasks. `envs` maps each tag to an environment.

    The `train` stream gives new tasks at each step, and other ones for each run `seed`. A `val` or
    `test` stream is one fixed set, whatever the step or seed, and holds no task twice. A step's
    tasks depend on nothing that was played before.
    """

    def __init__(
        self,
        envs: Mapping[str, EnvSettings],
        stream: StreamSettings | None = None,
        turns: TurnSettings | None = None,
        *,
        split: Split = "train",
        seed: int = 0,
    ) -> None:
        self._envs, self._seed = envs, seed
        self._stream = stream or StreamSettings()
        self._turns = turns or TurnSettings()
        self._shares = groups_per_tag(envs, self._stream)
        self._pools = {tag: EnvPool(tag, envs[tag], split) for tag in self._shares}
        self._threads = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="ragenv-env")
        self._held_out = None if split == "train" else self._distinct_tasks()

    def tasks(self, step: int) -> list[tuple[str, int]]:
        """The tag and the environment seed of each group."""
        if self._held_out is not None:
            return list(self._held_out)
        first = self._stream.first_seed + self._seed * SEEDS_PER_RUN + step * self._stream.groups
        tags = [tag for tag, count in self._shares.items() for _ in range(count)]
        return [(tag, first + group) for group, tag in enumerate(tags)]

    def instances(self, step: int) -> list[Instance]:
        """One instance per episode, group by group."""
        return [
            Instance(
                Slot(tag, self._seed, step, group, member, env_seed),
                self._pools[tag],
                self._envs[tag],
                self._turns,
                self._threads,
            )
            for group, (tag, env_seed) in enumerate(self.tasks(step))
            for member in range(self._stream.group_size)
        ]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools.values():
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _distinct_tasks(self) -> list[tuple[str, int]]:
        """Count up from the first seed, passing over those that repeat a task."""
        tasks: list[tuple[str, int]] = []
        seed = self._stream.first_seed
        for tag, count in self._shares.items():
            env = self._pools[tag].acquire()
            seeds: dict[object, int] = {}
            repeats = 0
            while len(seeds) < count and repeats < _REPEATS_BEFORE_GIVING_UP:
                task = env.reset(seed=seed)[1].get("task_id", seed)
                repeats = repeats + 1 if task in seeds else 0
                seeds.setdefault(task, seed)
                seed += 1
            self._pools[tag].release(env)
            if len(seeds) < count:
                logger.warning("%s has only %d held-out tasks, not %d.", tag, len(seeds), count)
            tasks += [(tag, env_seed) for env_seed in seeds.values()]
        return tasks


def groups_per_tag(envs: Mapping[str, EnvSettings], stream: StreamSettings) -> dict[str, int]:
    """`n_groups` by tag. Where equal shares leave a remainder, the first tags get it."""
    tags = stream.tags or tuple(envs)
    if not tags:
        raise UsageError("envs is empty, so there is nothing to play.")
    for tag in tags:
        if tag not in envs:
            raise UsageError(f"tags names '{tag}', which is not in envs. {suggest(tag, envs)}")
    if stream.groups < len(tags):
        raise UsageError(f"groups={stream.groups} is too few for {len(tags)} tags.")
    share, remainder = divmod(stream.groups, len(tags))
    counts = stream.n_groups or [share + (index < remainder) for index in range(len(tags))]
    if len(counts) != len(tags):
        raise UsageError(f"n_groups has {len(counts)} entries for {len(tags)} tags.")
    return dict(zip(tags, counts, strict=True))
