"""Which groups to train on."""

from collections.abc import Sequence

import numpy as np

from ragenv.rollout.rewards import spread


def widest_groups(scores: Sequence[Sequence[float]], keep: int) -> list[int]:
    """The `keep` groups whose raw scores vary most (StarPO-S, arXiv 2504.20073), in their order.

    Of groups with equal spread, the earlier stays.
    """
    spreads = np.array([spread(np.asarray(group, dtype=np.float64)) for group in scores])
    return sorted(np.argsort(-spreads, kind="stable")[:keep].tolist())
