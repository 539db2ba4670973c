"""Confidence intervals."""

import math

_Z95 = 1.959963984540054


def wilson_interval(rate: float, trials: int) -> tuple[float, float]:
    """The 95% score interval (Wilson 1927) for a success rate seen over independent trials."""
    weight = _Z95**2 / trials
    middle = (rate + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (rate * (1 - rate) + weight / 4)) / (1 + weight)
    return max(0.0, middle - half), min(1.0, middle + half)
