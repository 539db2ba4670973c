"""Decides which tasks are played: groups of identical seeded instances, step by step."""

import itertools
import logging
from collections.abc import Mapping
from typing import Self

from ragenv.config import EnvSettings, StreamSettings, TurnSettings
from ragenv.errors import UsageError, suggest
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.seats import Seats
from ragenv.splits import TEST_SEEDS, Split

logger = logging.getLogger(__name__)

Task = tuple[str, int]
"""A tag and an environment seed."""

SEEDS_PER_RUN = 1 << 32

FIRST_HELD_OUT_SEED = 123
"""Validation and evaluation both start here, so that `ragenv eval --split val` plays a run's tasks."""

_SEEDS_PER_GROUP = 1 << 20
_REPEATS_BEFORE_GIVING_UP = 500


class EnvStateManager:
    """One stream of tasks. `envs` maps each tag to an environment.

    The `train` stream gives new tasks at each step, and other ones for each run `seed`. A `val` or
    `test` stream is one fixed set, whatever the step or seed, and holds no task twice; `fixed`
    makes a `train` stream so too. A step's tasks depend on nothing that was played before.
    """

    def __init__(
        self,
        envs: Mapping[str, EnvSettings],
        stream: StreamSettings | None = None,
        turns: TurnSettings | None = None,
        *,
        split: Split = "train",
        seed: int = 0,
        fixed: bool = False,
    ) -> None:
        self._seed = seed
        self._split = split
        self._stream = stream or StreamSettings()
        self._shares = groups_per_tag(envs, self._stream)
        self._turns = {
            tag: (turns or TurnSettings()).updated(envs[tag].turn) for tag in self._shares
        }
        self.pools = {tag: EnvPool(tag, envs[tag], split) for tag in self._shares}
        self.first_observations: dict[str, str] = {}
        """For a fixed stream: each task's first observation by its id, if tasks can be held out."""
        self._fixed = self._distinct_tasks() if fixed or split != "train" else None

    def tasks(self, round_index: int) -> list[Task]:
        """The task of each group."""
        if self._fixed is not None:
            return list(self._fixed)
        starts = first_seeds(self._shares, self._stream, self._seed, round_index)
        return [(tag, starts[tag] + n) for tag, count in self._shares.items() for n in range(count)]

    def instances(
        self, round_index: int, only: Mapping[int, Task] | None = None, self_play: bool = False
    ) -> list[Instance]:
        """One instance per episode, group by group. `only` gives the groups' tasks by number.

        With `self_play`, a game that plays itself gives a group for each seat, numbered on from its own.
        """
        tasks = list(enumerate(self.tasks(round_index)) if only is None else only.items())
        for tag, pool in self.pools.items():
            pool.prepare([env_seed for _, (owner, env_seed) in tasks if owner == tag])
        instances = []
        members = range(self._stream.group_size)
        for group, (tag, env_seed) in tasks:
            seats = self.pools[tag].self_play_seats if self_play else 1
            games = [Seats() for _ in members] if seats > 1 else []
            for seat, member in itertools.product(range(seats), members):
                slot = Slot(tag, self._seed, round_index, group + seat, member, env_seed)
                instances.append(instance := self.instance(slot))
                if games:
                    instance.seat, instance.seats = seat, games[member]
        return instances

    def instance(self, slot: Slot) -> Instance:
        return Instance(slot, self.pools[slot.tag], self._turns[slot.tag])

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _distinct_tasks(self) -> list[Task]:
        """Count up from the first seed, passing over those that repeat a task."""
        tasks: list[Task] = []
        for tag, wanted in self._shares.items():
            pool, seed = self.pools[tag], self._stream.first_seed
            if self._split == "test" and not pool.takes_split and pool.settings.split_version > 1:
                seed += TEST_SEEDS.start
            count = min(wanted, pool.task_count or wanted) if pool.has_splits else wanted
            pool.prepare(range(seed, seed + count))
            seeds: dict[str | int, int] = {}
            repeats = 0
            while len(seeds) < count and repeats < _REPEATS_BEFORE_GIVING_UP:
                name, observation = pool.peek(seed) if pool.has_splits else (None, "")
                if observation:
                    self.first_observations[name or name_by_seed(tag, seed)] = observation
                task = name or seed
                repeats = repeats + 1 if task in seeds else 0
                seeds.setdefault(task, seed)
                seed += 1
            if len(seeds) < wanted:
                logger.warning("%s has only %d different tasks, not %d.", tag, len(seeds), wanted)
            tasks += [(tag, env_seed) for env_seed in seeds.values()]
        return tasks


def name_by_seed(tag: str, seed: int) -> str:
    """The name of a task to which its environment gives no id."""
    return f"{tag} seed {seed}"


def first_seeds(
    shares: Mapping[str, int], stream: StreamSettings, run_seed: int, round_index: int = 0
) -> dict[str, int]:
    """Each tag's first environment seed in a round of a training stream.

    Each tag counts up by itself, or it would see only a part of a file, for ever.
    """
    start = stream.first_seed + run_seed * SEEDS_PER_RUN
    seeds = {}
    for tag, count in shares.items():
        seeds[tag] = start + round_index * count
        start += count * _SEEDS_PER_GROUP
    return seeds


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
