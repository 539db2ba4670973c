"""Episodes as token sequences with loss masks and rewards.

Every mask comes from a recorded length, and each sampled token is in the loss of exactly one row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ragenv.rollout.episode import Episode, Ids, Turn


@dataclass(frozen=True, slots=True)
class Row:
    """Consecutive turns that extend one another. Entry i of each array is about token i."""

    episode: int
    """An index into the episodes that the rows were made from."""
    ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    sampled: NDArray[np.bool_]
    logprobs: NDArray[np.float64]
    """The sampler's, where `sampled`; else 0."""
    rewards: NDArray[np.float64]
    turn_ends: NDArray[np.bool_]
    """The last sampled token of each turn."""
    allowed: Mapping[int, Ids]
    """Position -> the ids that a restricted token was chosen among."""


def episode_rows(
    index: int, episode: Episode, turn_rewards: Sequence[float], train_on: str
) -> Iterator[Row]:
    """One row, or more where a turn's prompt does not continue the turn before."""
    turns = episode.turns
    observed = [0 if train_on == "replies" else turn.prompt.observed for turn in turns]
    if train_on == "observations":  # The first observation is the task, which only `all` trains on.
        observed[0] = 0
    starts = [number for number, turn in enumerate(turns) if not turn.prompt.continues]
    for start, stop in pairwise([*starts, len(turns)]):
        yield _row(index, turns[start:stop], turn_rewards[start:stop], observed[start:stop])


def _row(
    episode: int, turns: Sequence[Turn], turn_rewards: Sequence[float], observed: Sequence[int]
) -> Row:
    """`observed` is how many ids before each reply are trained on too.

    For prompts p, replies R and observed=(0, 1), the ids pppRRppR have the loss mask 00011011.
    """
    length = sum(len(turn.prompt.ids) + len(turn.reply.ids) for turn in turns)
    ids = np.empty(length, dtype=np.int64)
    loss_mask, sampled, turn_ends = np.zeros((3, length), dtype=bool)
    logprobs, rewards = np.zeros((2, length))
    allowed: dict[int, Ids] = {}
    stop = 0
    for turn, reward, observed_count in zip(turns, turn_rewards, observed, strict=True):
        prompt_start = stop
        start = prompt_start + len(turn.prompt.ids)
        stop = start + len(turn.reply.ids)
        ids[prompt_start:stop] = turn.prompt.ids + turn.reply.ids
        # A row's first token has nothing before it to be predicted from.
        loss_mask[max(start - observed_count, 1) : stop] = True
        sampled[start:stop] = True
        logprobs[start:stop] = turn.reply.logprobs
        rewards[stop - 1] = reward
        turn_ends[stop - 1] = True
        allowed.update(enumerate(turn.reply.allowed or (), start))
    return Row(episode, ids, loss_mask, sampled, logprobs, rewards, turn_ends, allowed)
