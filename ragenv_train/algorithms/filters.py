"""Which groups to train on (StarPO-S, arXiv 2504.20073, and its successors)."""

import math
from collections.abc import Sequence

import numpy as np

from ragenv.rollout.rewards import spread


def kept_groups(
    scores: Sequence[Sequence[float]], rank: str, ratio: float, groups: int
) -> list[int]:
    """The groups that stay, in their order, by their raw scores. Of equals, the earlier stays.

    `groups` is how many were played, which is more than `len(scores)` if some failed.
    """
    arrays = [np.asarray(group, dtype=np.float64) for group in scores]
    stds = np.array([spread(group) for group in arrays])
    if rank == "max_mean":
        keys = np.array([group.max() - group.mean() for group in arrays])
    else:
        keys = -stds if rank == "std_rev" else stds
    order = np.argsort(-keys, kind="stable")
    keep = math.floor(ratio * groups + 1e-9)
    if rank == "variance_share":
        sums = np.cumsum(stds[order] ** 2)
        keep = int(np.searchsorted(sums, ratio * sums[-1] * (1 - 1e-12))) + 1 if stds.any() else 0
    return sorted(order[:keep].tolist())
