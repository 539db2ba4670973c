"""Filters choose the groups to train on (StarPO-S, arXiv 2504.20073, and its successors).

A filter returns the indices of the groups that stay. Among equal groups, the earlier one stays.
"""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ragenv.errors import UsageError
from ragenv.rollout import Episode
from ragenv.rollout.rewards import spread
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.registry import Registry
from ragenv_train.config.algorithm import FilterSettings


@dataclass(frozen=True)
class Groups:
    """The groups of one step, without the episodes that failed."""

    scores: Sequence[Floats]
    """The raw scores of each group's episodes."""
    played: int
    """How many groups were played. That is more than `len(scores)` if some failed as a whole."""
    step: int = 0
    """The training step, from 1."""
    episodes: Sequence[Sequence[Episode]] = ()
    """Each group's episodes."""


def std(groups: Groups, settings: FilterSettings) -> list[int]:
    """Keep the groups whose scores vary most."""
    return _highest(_spreads(groups))[: settings.groups_kept(groups.played)]


def std_rev(groups: Groups, settings: FilterSettings) -> list[int]:
    """Keep the groups whose scores vary least."""
    return _highest(-_spreads(groups))[: settings.groups_kept(groups.played)]


def max_mean(groups: Groups, settings: FilterSettings) -> list[int]:
    """Keep the groups whose best score is furthest above their mean."""
    leads = np.array([scores.max() - scores.mean() for scores in groups.scores])
    return _highest(leads)[: settings.groups_kept(groups.played)]


def variance_share(groups: Groups, settings: FilterSettings) -> list[int]:
    """Keep the fewest groups that together have `ratio` of the summed variance."""
    spreads = _spreads(groups)
    if not spreads.any():
        return []
    order = _highest(spreads)
    sums = np.cumsum(spreads[order] ** 2)
    wanted = settings.ratio * sums[-1] * (1 - 1e-12)  # Rounding must not put it out of reach.
    return order[: int(np.searchsorted(sums, wanted)) + 1]


_BUILT_IN = (std, std_rev, max_mean, variance_share)
FILTERS = Registry("filter.rank", "groups", {each.__name__: each for each in _BUILT_IN})


def kept_groups(groups: Groups, settings: FilterSettings) -> list[int]:
    """Call the chosen filter and check its result. Returns the indices in ascending order."""
    result = FILTERS.call(settings.rank, groups, settings)
    count = len(groups.scores)
    indices: list[Any] = list(result) if np.iterable(result) else [None]
    for index in indices:
        is_whole = isinstance(index, int | np.integer) and not isinstance(index, bool)
        if not (is_whole and 0 <= index < count):
            raise UsageError(
                f"{settings.rank} must return the indices of the groups to keep, from 0 to "
                f"{count - 1}, not {reprlib.repr(result)}."
            )
    return sorted(set(map(int, indices)))


def _spreads(groups: Groups) -> Floats:
    return np.array([spread(scores) for scores in groups.scores])


def _highest(keys: Floats) -> list[int]:
    """The indices of `keys`, from the highest key to the lowest."""
    return [int(index) for index in np.argsort(-keys, kind="stable")]
