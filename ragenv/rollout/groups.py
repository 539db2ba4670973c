"""Compares scores within their groups."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

EPSILON = 1e-6


def members_by_group(groups: Sequence[Hashable]) -> list[list[int]]:
    """The indices that share each label, in order of first appearance: "aba" gives [[0, 2], [1]]."""
    members: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        members.setdefault(group, []).append(index)
    return list(members.values())


def spread(scores: NDArray[np.float64]) -> float:
    """The sample standard deviation; exactly 0 for one score, or for mere rounding residue."""
    std = float(scores.std(ddof=1)) if len(scores) > 1 else 0.0
    return std if std > EPSILON else 0.0


def center(scores: ArrayLike, groups: Sequence[Hashable], scale: bool) -> NDArray[np.float64]:
    """Subtract each group's mean, and divide by its spread if `scale`. No spread gives zeros."""
    values = np.asarray(scores, dtype=np.float64)
    centered = np.zeros_like(values)
    for members in members_by_group(groups):
        group = values[members]
        if std := spread(group):
            centered[members] = (group - group.mean()) / (std + EPSILON if scale else 1.0)
    return centered
