"""Turns the rewards of episodes into those of their tokens: sums, normalisation and placement."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ragenv.config import RewardSettings
from ragenv.rollout.episode import Episode
from ragenv.rollout.groups import center

TurnRewards = list[float]
"""One number for each turn of an episode. It belongs on the turn's last sampled token."""


def turn_rewards(episode: Episode, baseline: float = 0.0) -> TurnRewards:
    """Each turn's reward plus its penalty. `baseline` is taken off the last turn's."""
    *earlier, last = (turn.outcome for turn in episode.turns)
    rewards = [outcome.reward + outcome.penalty for outcome in earlier]
    return [*rewards, last.reward + (last.penalty - baseline)]


def sum_rewards(rewards: Sequence[TurnRewards]) -> NDArray[np.float64]:
    """Each episode's score."""
    return np.array([math.fsum(each) for each in rewards])


def normalize_scores(
    scores: ArrayLike, episodes: Sequence[Episode], settings: RewardSettings
) -> NDArray[np.float64]:
    """Normalise each episode's score among those of its group, of its tag or of the whole batch."""
    labels = [
        {"state": episode.group, "inductive": episode.tag, "batch": None}[settings.grouping]
        for episode in episodes
    ]
    return normalize(scores, labels, settings.normalization)


def place_rewards(
    rewards: Sequence[TurnRewards], scores: NDArray[np.float64], settings: RewardSettings
) -> list[TurnRewards]:
    """With `per_turn`, the rewards stay where they are. Otherwise the last turn gets the score."""
    if settings.placement == "per_turn":
        return list(rewards)
    return [[0.0] * (len(each) - 1) + [score] for each, score in zip(rewards, scores, strict=True)]


def normalize(scores: ArrayLike, groups: Sequence[Hashable], method: str) -> NDArray[np.float64]:
    """Apply a `RewardSettings.normalization`. If no group has two scores, they stay as they are."""
    if method == "identity" or len(set(groups)) == len(groups):
        return np.asarray(scores, dtype=np.float64)
    centered = center(scores, groups, scale=method != "mean")
    return centered.clip(-1.0, 3.0) if method == "asym_clip" else centered
