"""Advantage estimators. Masked positions are skipped, whatever they hold, and come out as 0."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.rollout.rewards import EPSILON, center, members_by_group

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def gae(
    rewards_ET: Floats,
    values_ET: Floats,
    mask_ET: Mask,
    gamma: float,
    lam: float,
    ends_ET: Mask | None = None,
) -> tuple[Floats, Floats]:
    """Advantages and returns [E, T] (Schulman et al., arXiv 1506.02438), over unmasked tokens.

    A token's value is the critic's estimate just before that token. Nothing flows back into a token
    of `ends_ET` from those after it.
    """
    values_ET = np.where(mask_ET, values_ET, 0.0)
    advantages_ET = np.zeros(mask_ET.shape)
    next_value_E, next_advantage_E = np.zeros((2, len(mask_ET)))
    for t in reversed(range(mask_ET.shape[1])):
        live = mask_ET[:, t]
        if ends_ET is not None:
            next_value_E[ends_ET[:, t]] = next_advantage_E[ends_ET[:, t]] = 0.0
        delta = rewards_ET[live, t] + gamma * next_value_E[live] - values_ET[live, t]
        next_advantage_E[live] = delta + gamma * lam * next_advantage_E[live]
        next_value_E[live] = values_ET[live, t]
        advantages_ET[live, t] = next_advantage_E[live]
    return advantages_ET, advantages_ET + values_ET


def bi_level_gae(
    rewards_ET: Floats,
    values_ET: Floats,
    mask_ET: Mask,
    turn_ends_ET: Mask,
    gamma: float,
    lam: float,
    turn_gamma: float,
) -> tuple[Floats, Floats]:
    """GAE across the ends of turns, and then within each turn (RAGEN, arXiv 2504.20073)."""
    _, turn_returns_ET = gae(rewards_ET, values_ET, turn_ends_ET, turn_gamma, lam)
    rewards_ET = np.where(turn_ends_ET, turn_returns_ET, rewards_ET)
    return gae(rewards_ET, values_ET, mask_ET, gamma, lam, turn_ends_ET)


def grpo(
    rewards_ET: Floats,
    mask_ET: Mask,
    groups_E: Sequence[Hashable],
    scale: bool = True,
    length_weight: bool = False,
) -> Floats:
    """Each episode's standard score within its group, on all its tokens (arXiv 2402.03300)."""
    advantages_E = center(_totals(rewards_ET, mask_ET), groups_E, scale)
    if length_weight:
        lengths_E = mask_ET.sum(axis=1)
        advantages_E /= (lengths_E + EPSILON) / lengths_E.mean()
    return np.where(mask_ET, advantages_E[:, None], 0.0)


def rloo(rewards_ET: Floats, mask_ET: Mask, groups_E: Sequence[Hashable]) -> Floats:
    """Each episode's score minus the mean of its group's other members (arXiv 2402.14740)."""
    advantages_E = center(_totals(rewards_ET, mask_ET), groups_E, scale=False)
    for members in members_by_group(groups_E):
        advantages_E[members] *= len(members) / max(len(members) - 1, 1)
    return np.where(mask_ET, advantages_E[:, None], 0.0)


def rewards_to_go(rewards_ET: Floats, mask_ET: Mask, gamma: float) -> Floats:
    """Whitened, these are the advantages of REINFORCE++ (arXiv 2501.03262)."""
    return gae(rewards_ET, np.zeros(mask_ET.shape), mask_ET, gamma, 1.0)[1]


def same_state_advantages(
    rewards_ET: Floats,
    mask_ET: Mask,
    turn_ends_ET: Mask,
    states: Sequence[Hashable],
    turn_gamma: float,
    scale: bool,
) -> Floats:
    """GiGPO's step advantage (arXiv 2505.10978): a turn's return against those of the same state.

    `states` has one label per turn, episode by episode, and must tell the groups apart.
    """
    ends_N = turn_ends_ET[mask_ET]
    turn_N = ends_N.cumsum() - ends_N
    turn_rewards_ET = np.zeros(mask_ET.shape)
    turn_rewards_ET[turn_ends_ET] = np.bincount(turn_N, rewards_ET[mask_ET])
    returns = rewards_to_go(turn_rewards_ET, turn_ends_ET, turn_gamma)[turn_ends_ET]
    advantages_ET = np.zeros(mask_ET.shape)
    advantages_ET[mask_ET] = center(returns, states, scale)[turn_N]
    return advantages_ET


def whiten(values_ET: Floats, mask_ET: Mask) -> Floats:
    """Zero mean and unit variance over all unmasked tokens; zeros if there are fewer than two."""
    kept = values_ET[mask_ET]
    if len(kept) < 2:
        return np.zeros(mask_ET.shape)
    return np.where(mask_ET, (values_ET - kept.mean()) / np.sqrt(kept.var(ddof=1) + 1e-8), 0.0)


def _totals(rewards_ET: Floats, mask_ET: Mask) -> Floats:
    totals_E: Floats = np.where(mask_ET, rewards_ET, 0.0).sum(axis=1)
    return totals_E
