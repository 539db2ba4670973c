"""Advantage estimators. Masked positions are skipped, whatever they hold, and come out as 0."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.rollout.groups import EPSILON, center, members_by_group, spread

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def gae(
    rewards_ET: Floats,
    values_ET: Floats,
    mask_ET: Mask,
    gamma: float,
    lam: float | Floats,
    ends_ET: Mask | None = None,
) -> tuple[Floats, Floats]:
    """Advantages and returns [E, T] (Schulman et al., arXiv 1506.02438), over unmasked tokens.

    A token's value is the critic's estimate just before that token. Nothing flows back into a token
    of `ends_ET` from those after it. `lam` is one number, or one for each episode.
    """
    lam_E = np.broadcast_to(lam, len(mask_ET))
    values_ET = np.where(mask_ET, values_ET, 0.0)
    advantages_ET = np.zeros(mask_ET.shape)
    next_value_E, next_advantage_E = np.zeros((2, len(mask_ET)))
    for t in reversed(range(mask_ET.shape[1])):
        live = mask_ET[:, t]
        if ends_ET is not None:
            next_value_E[ends_ET[:, t]] = next_advantage_E[ends_ET[:, t]] = 0.0
        delta = rewards_ET[live, t] + gamma * next_value_E[live] - values_ET[live, t]
        next_advantage_E[live] = delta + gamma * lam_E[live] * next_advantage_E[live]
        next_value_E[live] = values_ET[live, t]
        advantages_ET[live, t] = next_advantage_E[live]
    return advantages_ET, advantages_ET + values_ET


def turn_gae(
    rewards_ET: Floats,
    values_ET: Floats,
    mask_ET: Mask,
    turn_ends_ET: Mask,
    turn_gamma: float,
    lam: float | Floats,
) -> tuple[Floats, Floats]:
    """GAE in which a whole reply is one action (Turn-PPO, arXiv 2512.17008).

    A turn's value is the one before its first token. All its tokens get its advantage and return.
    """
    starts_ET = turn_starts(mask_ET, turn_ends_ET)
    turn_N = starts_ET[mask_ET].cumsum() - 1
    turn_rewards_ET = np.zeros(mask_ET.shape)
    turn_rewards_ET[starts_ET] = np.bincount(turn_N, rewards_ET[mask_ET])
    advantages_ET, returns_ET = gae(turn_rewards_ET, values_ET, starts_ET, turn_gamma, lam)
    advantages_ET[mask_ET] = advantages_ET[starts_ET][turn_N]
    returns_ET[mask_ET] = returns_ET[starts_ET][turn_N]
    return advantages_ET, returns_ET


def turn_starts(mask_ET: Mask, turn_ends_ET: Mask) -> Mask:
    """The first token of each turn. The ends [0, 1, 1, 0, 1] give [1, 0, 1, 1, 0]."""
    starts_ET = mask_ET.copy()
    starts_ET[:, 1:] &= turn_ends_ET[:, :-1]
    return starts_ET


def adaptive_lam(lengths_E: NDArray[np.int64], alpha: float) -> Floats:
    """A lambda under which a reward reaches equally far back in any episode (arXiv 2504.05118)."""
    lam_E: Floats = np.maximum(1 - 1 / (alpha * lengths_E), 0.0)
    return lam_E


def bi_level_gae(
    rewards_ET: Floats,
    values_ET: Floats,
    mask_ET: Mask,
    turn_ends_ET: Mask,
    gamma: float,
    lam: float | Floats,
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


def relative_spreads(scores_E: Floats, groups_E: Sequence[Hashable]) -> Floats:
    """For each episode, the spread of its group's scores over the largest spread of any group."""
    spreads_E = np.zeros(len(scores_E))
    for members in members_by_group(groups_E):
        spreads_E[members] = spread(scores_E[members])
    relative_E: Floats = spreads_E / (spreads_E.max() or 1.0)
    return relative_E


def whiten(values_ET: Floats, mask_ET: Mask) -> Floats:
    """Zero mean and unit variance over all unmasked tokens; zeros if there are fewer than two."""
    kept = values_ET[mask_ET]
    if len(kept) < 2:
        return np.zeros(mask_ET.shape)
    return np.where(mask_ET, (values_ET - kept.mean()) / np.sqrt(kept.var(ddof=1) + 1e-8), 0.0)


def _totals(rewards_ET: Floats, mask_ET: Mask) -> Floats:
    totals_E: Floats = np.where(mask_ET, rewards_ET, 0.0).sum(axis=1)
    return totals_E
