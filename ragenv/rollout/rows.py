"""Episodes as token sequences with loss masks and rewards.

Every mask comes from a recorded length, and each sampled token is in the loss of exactly one row.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from ragenv.chat.message import Ids, PlacedImages
from ragenv.rollout.episode import Episode, Turn
from ragenv.rollout.rewards import TurnRewards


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
    """The last sampled token of each turn. A summary has none, as it is a part of the next turn."""
    allowed: Mapping[int, Ids]
    """Position -> the ids that a restricted token was chosen among."""
    images: PlacedImages = ()
    """The images among the ids. Their tokens never have a loss."""


_ARRAYS = ("ids", "loss_mask", "sampled", "logprobs", "rewards", "turn_ends")


@dataclass(frozen=True, slots=True)
class JoinedRows:
    """Rows laid end to end. A step has thousands, and arrays for each of them are slow to make."""

    episodes: list[int]
    """Each row's `Row.episode`."""
    bounds: list[int]
    """Where each row starts, and then where the last one ends."""
    tokens: Row
    """The tokens of all the rows. Its `episode` means nothing."""

    def split(self) -> list[Row]:
        rows, choices = [], self.tokens.allowed
        for episode, (start, stop) in zip(self.episodes, pairwise(self.bounds), strict=True):
            arrays = {name: getattr(self.tokens, name)[start:stop] for name in _ARRAYS}
            sampled = np.flatnonzero(arrays["sampled"]).tolist()
            allowed = {at: choices[start + at] for at in sampled if start + at in choices}
            rows.append(Row(episode, allowed=allowed, images=self.images(start, stop), **arrays))
        return rows

    def images(self, start: int, stop: int) -> PlacedImages:
        """The images of the row that spans these tokens, placed from the row's start."""
        if not (images := self.tokens.images):
            return ()
        first, last = (
            bisect.bisect_left(images, at, key=lambda i: i.start) for at in (start, stop)
        )
        return tuple(each.moved(-start) for each in images[first:last])


def join_episodes(
    episodes: Mapping[int, Episode], turn_rewards: Sequence[TurnRewards], train_on: str
) -> JoinedRows:
    """One row for each episode, or more where a turn's prompt does not continue the turn before.

    The keys of `episodes` become `Row.episode`, and `turn_rewards` has an entry for each episode.
    For prompts p, replies R and 0 and 1 observed ids, pppRRppR has the loss mask 00011011.
    """
    by_episode = [episode.sampled for episode in episodes.values()]
    turns = list(chain.from_iterable(by_episode))  # A summary is laid out as a turn is.
    owners = np.repeat(list(episodes), list(map(len, by_episode)))
    parts = [part.ids for turn in turns for part in (turn.prompt, turn.reply)]
    sizes = np.array([len(part) for part in parts], dtype=np.int64).reshape(-1, 2)
    lengths, reply_lengths = sizes.sum(axis=1), sizes[:, 1]
    stops = lengths.cumsum()
    ids = np.fromiter(chain.from_iterable(parts), np.int64, lengths.sum())
    to_turn_end = stops.repeat(lengths) - np.arange(len(ids))  # For pppRRppR it is 54321321.

    observed = np.array([0 if train_on == "replies" else t.prompt.observed for t in turns], int)
    if train_on == "observations":  # The first observation is the task, which only `all` trains on.
        observed[np.unique(owners, return_index=True)[1]] = 0
    loss_mask = to_turn_end <= (observed + reply_lengths).repeat(lengths)
    images = tuple(
        image.moved(start)
        for turn, start in zip(turns, (stops - lengths).tolist(), strict=True)
        for image in turn.prompt.images
    )
    for image in images:
        loss_mask[image.start : image.stop] = False
    starts_row = np.array([not turn.prompt.continues for turn in turns], dtype=bool)
    row_starts = (stops - lengths)[starts_row]
    loss_mask[row_starts] = False  # A row's first token has nothing before it to be predicted from.

    sampled = to_turn_end <= reply_lengths.repeat(lengths)
    logprobs, rewards = np.zeros((2, len(ids)))
    logprobs[sampled] = list(chain.from_iterable(turn.reply.logprobs for turn in turns))
    turn_ends = np.zeros(len(ids), dtype=bool)
    turn_ends[stops[[isinstance(turn, Turn) for turn in turns]] - 1] = True
    rewards[turn_ends] = list(chain.from_iterable(turn_rewards))
    allowed: dict[int, Ids] = {}
    for turn, start in zip(turns, (stops - reply_lengths).tolist(), strict=True):
        allowed.update(enumerate(turn.reply.allowed or (), start))
    tokens = Row(0, ids, loss_mask, sampled, logprobs, rewards, turn_ends, allowed, images)
    return JoinedRows(owners[starts_row].tolist(), [*row_starts.tolist(), len(ids)], tokens)
