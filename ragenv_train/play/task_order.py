"""Which tasks each batch of a run plays: new ones, or those that a curriculum chooses."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from ragenv.errors import UsageError
from ragenv.evaluation.scores import by_task
from ragenv.rollout import Episode
from ragenv.rollout.state_manager import Task, first_seeds, groups_per_tag
from ragenv_train.config.play import CurriculumSettings
from ragenv_train.play.environments import Environments

logger = logging.getLogger(__name__)

Position = dict[str, Any]
"""What a task order must remember in a checkpoint, as JSON data."""

_TOO_HARD, _TOO_EASY = 0.25, 0.75
_MOST_TRIES = 10_000


class TaskOrder(Protocol):
    def next_tasks(self) -> list[Task]:
        """The tasks of one more batch."""
        ...

    def observe(self, episodes: Sequence[Episode]) -> None:
        """Take note of how some tasks went."""
        return

    def position(self) -> Position: ...

    def restore(self, position: Position) -> None: ...


def make_task_order(envs: Environments) -> TaskOrder:
    settings = envs.settings
    shares = groups_per_tag(settings.envs, settings.train)
    seeds = first_seeds(shares, settings.train, settings.seed)
    if settings.curriculum.by == "level":
        return ByLevel(shares, seeds, settings.curriculum)
    if settings.curriculum.by == "success":
        counts = {tag: pool.task_count for tag, pool in envs.training.pools.items()}
        return BySuccess(shares, seeds, counts, settings.curriculum, settings.seed)
    return NewTasks(shares, seeds)


def next_groups(order: TaskOrder, envs: Environments, first_group: int) -> dict[int, Task]:
    """The order's next tasks, by the number of their group.

    In self-play each seat is a group of its own, or the seats' rewards would cancel out. So a game
    with two seats takes two numbers, and only every second task of its tag is played.
    """
    groups: dict[int, Task] = {}
    offered: Counter[str] = Counter()
    number = first_group
    for tag, env_seed in order.next_tasks():
        seats = envs.training.pools[tag].self_play_seats
        if offered[tag] % seats == 0:
            groups[number] = (tag, env_seed)
            number += seats
        offered[tag] += 1
    if _may_share_tasks(envs):
        return {group: _avoid_held_out(task, envs) for group, task in groups.items()}
    return groups


def _may_share_tasks(envs: Environments) -> bool:
    """Whether a task that one tag holds out can be a training task of another, as with files."""
    tags = envs.settings.envs
    if len(tags) == 1 or any(env.split_version == 1 for env in tags.values()):
        return False
    has_training_file = any(pool.task_count for pool in envs.training.pools.values())
    return has_training_file or bool(envs.held_out.listed_ids)


def _avoid_held_out(task: Task, envs: Environments) -> Task:
    """The task itself, or else the first after it that no tag holds out."""
    tag, first_seed = task
    pool = envs.training.pools[tag]
    if not (pool.takes_split and pool.has_splits):
        return task
    for seed in range(first_seed, first_seed + (pool.task_count or _MOST_TRIES)):
        task_id, _ = pool.peek(seed)
        if not envs.held_out.has_id(task_id):
            return tag, seed
    raise UsageError(f"Each training task of {tag} is held out by another entry of envs.")


class NewTasks(TaskOrder):
    """Each tag gets its share of the groups, and its environment seeds count up."""

    def __init__(self, shares: Mapping[str, int], first_seeds: Mapping[str, int]) -> None:
        self._shares = dict(shares)
        self._next_seeds = dict(first_seeds)

    def next_tasks(self) -> list[Task]:
        tasks = []
        for tag, count in self.shares().items():
            tasks += [(tag, self._next_seeds[tag] + n) for n in range(count)]
            self._next_seeds[tag] += count
        return tasks

    def shares(self) -> dict[str, int]:
        """How many groups each tag gets now."""
        return self._shares

    def position(self) -> Position:
        return {"next_seeds": dict(self._next_seeds)}

    def restore(self, position: Position) -> None:
        self._next_seeds |= position.get("next_seeds", {})


class ByLevel(NewTasks):
    """The tags are levels, from easy to hard. Success on the current one opens the next."""

    def __init__(
        self,
        shares: Mapping[str, int],
        first_seeds: Mapping[str, int],
        settings: CurriculumSettings,
    ) -> None:
        super().__init__(shares, first_seeds)
        self._settings = settings
        self._levels = list(shares)
        self._level = 0
        self._recent: list[float] = []

    def shares(self) -> dict[str, int]:
        """The earlier levels divide the share `review` equally. Any remainder goes to the current."""
        groups = sum(self._shares.values())
        earlier = self._levels[: self._level]
        each = int(groups * self._settings.review / max(len(earlier), 1))
        if self._settings.review:
            each = max(each, 1)
        return {**dict.fromkeys(earlier, each), self._tag: groups - each * len(earlier)}

    def observe(self, episodes: Sequence[Episode]) -> None:
        window = self._settings.window
        rates = [rate for (tag, _), rate in _success_rates(episodes).items() if tag == self._tag]
        self._recent = [*self._recent, *rates][-window:]
        passed = len(self._recent) == window and fmean(self._recent) >= self._settings.threshold
        if passed and self._level + 1 < len(self._levels):
            self._level += 1
            self._recent = []
            logger.info("The curriculum moves on to %s.", self._tag)

    def position(self) -> Position:
        return super().position() | {"level": self._tag, "recent": list(self._recent)}

    def restore(self, position: Position) -> None:
        super().restore(position)
        if position.get("level") in self._levels:
            self._level = self._levels.index(position["level"])
            self._recent = list(position["recent"])

    @property
    def _tag(self) -> str:
        return self._levels[self._level]


class BySuccess(TaskOrder):
    """Draws from finite sets, and prefers the tasks that were last won sometimes but not always."""

    def __init__(
        self,
        shares: Mapping[str, int],
        first_seeds: Mapping[str, int],
        task_counts: Mapping[str, int | None],
        settings: CurriculumSettings,
        seed: int,
    ) -> None:
        self._shares, self._first_seeds = shares, dict(first_seeds)
        self._low_weight, self._seed = settings.low_weight, seed
        self._draws = 0
        self._is_low: dict[str, np.ndarray] = {}
        for tag, count in task_counts.items():
            if count is None:
                raise UsageError(
                    f"curriculum.by=success needs a finite set of tasks, and {tag} generates its "
                    "own. Use curriculum.by=level."
                )
            self._is_low[tag] = np.zeros(count, dtype=bool)

    def next_tasks(self) -> list[Task]:
        rng = np.random.default_rng([self._seed, self._draws, 2])
        self._draws += 1
        tasks = []
        for tag, groups in self._shares.items():
            weights = np.where(self._is_low[tag], self._low_weight, 1.0)
            must_repeat = groups > len(weights)
            drawn = rng.choice(len(weights), groups, replace=must_repeat, p=weights / weights.sum())
            tasks += [(tag, self._first_seeds[tag] + int(index)) for index in drawn]
        return tasks

    def observe(self, episodes: Sequence[Episode]) -> None:
        for (tag, env_seed), rate in _success_rates(episodes).items():
            index = env_seed - self._first_seeds[tag]
            if index < len(self._is_low[tag]):  # The stand-in for a held-out task may lie beyond.
                self._is_low[tag][index] = not _TOO_HARD < rate <= _TOO_EASY

    def position(self) -> Position:
        low = {tag: np.flatnonzero(is_low).tolist() for tag, is_low in self._is_low.items()}
        return {"first_seeds": dict(self._first_seeds), "draws": self._draws, "low_weight": low}

    def restore(self, position: Position) -> None:
        self._first_seeds |= position.get("first_seeds", {})
        self._draws = position.get("draws", 0)
        for tag, is_low in self._is_low.items():
            stored = position.get("low_weight", {}).get(tag, [])
            is_low[:] = np.isin(np.arange(len(is_low)), stored)


def _success_rates(episodes: Sequence[Episode]) -> dict[Task, float]:
    return {
        (tag, env_seed): fmean(episode.success for episode in group)
        for (tag, _, env_seed), group in by_task(episodes).items()
    }
