"""Task orders that follow what the policy can do so far."""

import logging
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ragenv.errors import UsageError
from ragenv.evaluation.scores import by_task
from ragenv.rollout import Episode
from ragenv.rollout.state_manager import Task
from ragenv_train.config.sources import CurriculumSettings
from ragenv_train.sources.tasks import NewTasks, TaskOrder

logger = logging.getLogger(__name__)

_TOO_HARD, _TOO_EASY = 0.25, 0.75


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

    def position(self) -> dict[str, Any]:
        return super().position() | {"level": self._tag, "recent": list(self._recent)}

    def restore(self, position: dict[str, Any]) -> None:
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
            is_low = not _TOO_HARD < rate <= _TOO_EASY
            self._is_low[tag][env_seed - self._first_seeds[tag]] = is_low

    def position(self) -> dict[str, Any]:
        low = {tag: np.flatnonzero(is_low).tolist() for tag, is_low in self._is_low.items()}
        return {"first_seeds": dict(self._first_seeds), "draws": self._draws, "low_weight": low}

    def restore(self, position: dict[str, Any]) -> None:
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
