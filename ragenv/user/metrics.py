"""Lets the user's own code log metrics."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from ragenv.errors import UsageError, first_line


class Means:
    """A running mean for each name."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self._counts: dict[str, int] = {}

    def add(self, name: str, total: float, count: int = 1) -> None:
        """Add `count` values whose sum is `total`."""
        self._totals[name] = self._totals.get(name, 0.0) + total
        self._counts[name] = self._counts.get(name, 0) + count

    def merge(self, other: "Means", prefix: str = "") -> None:
        for name, total in other._totals.items():
            self.add(prefix + name, total, other._counts[name])

    def result(self, prefix: str = "") -> dict[str, float]:
        return {
            prefix + name: self._totals[name] / count
            for name, count in self._counts.items()
            if count
        }


_collector: ContextVar[Means | None] = ContextVar("collector", default=None)


def log_metric(name: str, value: Any) -> None:
    """Log a number, or all the numbers of an array or a tensor. Their mean is what is recorded.

    From an environment, a tool or a reward function, it appears as `train/env/NAME` and
    `val/env/NAME`. From a filter, an estimator or a loss, it appears as `custom/NAME`. Outside a
    run or an evaluation, it is ignored.
    """
    if not (name and isinstance(name, str)):
        raise UsageError(f"log_metric takes a name and then a value, and the name is {name!r}.")
    if hasattr(value, "detach"):  # A torch tensor, which may be on a GPU or carry a gradient.
        value = value.detach().cpu().double().numpy()
    try:
        numbers = np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise UsageError(f"The metric {name} must be numbers: {first_line(error)}") from None
    if (collector := _collector.get()) is not None:
        collector.add(name, float(numbers.sum()), numbers.size)


def numbers_in(fields: Mapping[Any, Any]) -> dict[str, float]:
    """The entries of a dict from the user's code that can serve as metrics."""
    return {
        str(key): float(value)
        for key, value in fields.items()
        if isinstance(value, int | float | np.number | np.bool_) and np.isfinite(float(value))
    }


@contextlib.contextmanager
def collect_metrics() -> Iterator[Means]:
    """Gather what `log_metric` is given within the block."""
    means = Means()
    token = _collector.set(means)
    try:
        yield means
    finally:
        _collector.reset(token)
