"""Confidence intervals and pass@k. The task is the unit: its samples are not independent."""

import math
from collections.abc import Sequence

import numpy as np

_Z95 = 1.959963984540054
_RESAMPLES = 10_000

Interval = tuple[float, float]


def wilson_interval(rate: float, trials: int) -> Interval:
    """The 95% score interval (Wilson 1927) for a success rate seen over independent trials."""
    weight = _Z95**2 / trials
    middle = (rate + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (rate * (1 - rate) + weight / 4)) / (1 + weight)
    return max(0.0, middle - half), min(1.0, middle + half)


def bootstrap_interval(values: Sequence[float], lowest: float = 0.0) -> Interval:
    """The 95% percentile interval for the mean of one value per task, each from `lowest` to 1.

    If all values are equal, resampling would claim certainty. Wilson's interval then bounds the share
    of tasks that could differ, and those are taken to be at `lowest` or at 1.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        value = float(distinct[0])
        _, unseen = wilson_interval(0, len(values))
        return value - unseen * (value - lowest), value + unseen * (1 - value)
    draws = np.random.default_rng(0).multinomial(len(values), counts / len(values), _RESAMPLES)
    low, high = np.quantile(draws @ distinct / len(values), [0.025, 0.975])
    return float(low), float(high)


def pass_at_k(samples: int, wins: int, k: int) -> float:
    """The unbiased chance that any of k samples wins (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(samples - wins, k) / math.comb(samples, k)
