"""Advantage estimators. Masked positions are skipped, whatever they hold, and come out as 0."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.rollout.rewards import center

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def gae(
    rewards_ET: Floats, values_ET: Floats, mask_ET: Mask, gamma: float, lam: float
) -> tuple[Floats, Floats]:
    """Advantages and returns [E, T] (Schulman et al., arXiv 1506.02438), over unmasked tokens.

    A token's value is the critic's estimate just before that token.
    """
    values_ET = np.where(mask_ET, values_ET, 0.0)
    advantages_ET = np.zeros(mask_ET.shape)
    next_value_E, next_advantage_E = np.zeros((2, len(mask_ET)))
    for t in reversed(range(mask_ET.shape[1])):
        live = mask_ET[:, t]
        delta = rewards_ET[live, t] + gamma * next_value_E[live] - values_ET[live, t]
        next_advantage_E[live] = delta + gamma * lam * next_advantage_E[live]
        next_value_E[live] = values_ET[live, t]
        advantages_ET[live, t] = next_advantage_E[live]
    return advantages_ET, advantages_ET + values_ET


def grpo(rewards_ET: Floats, mask_ET: Mask, groups_E: Sequence[Hashable]) -> Floats:
    """Each episode's standard score within its group, on all its tokens (arXiv 2402.03300)."""
    scores_E = np.where(mask_ET, rewards_ET, 0.0).sum(axis=1)
    return np.where(mask_ET, center(scores_E, groups_E, scale=True)[:, None], 0.0)


def whiten(values_ET: Floats, mask_ET: Mask) -> Floats:
    """Zero mean and unit variance over all unmasked tokens; zeros if there are fewer than two."""
    kept = values_ET[mask_ET]
    if len(kept) < 2:
        return np.zeros(mask_ET.shape)
    return np.where(mask_ET, (values_ET - kept.mean()) / np.sqrt(kept.var(ddof=1) + 1e-8), 0.0)
