"""The rows of a step as flat arrays with one entry per trained token, episode by episode."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.chat.message import Ids
from ragenv.rollout import Episode
from ragenv.rollout.rows import JoinedRows
from ragenv_train.algorithms.advantages import Floats

Indices = NDArray[np.int64]

NO_ACTION = -1


class Batch:
    """N is the number of trained tokens, E of episodes, and T of the most sampled tokens in one.

    For example, two rows with the loss masks [0, 1, 1] and [0, 0, 1] give N = 3,
    `row_N` = [0, 0, 1] and `position_N` = [1, 2, 2].
    """

    def __init__(self, joined: JoinedRows, played: Sequence[Episode] = ()) -> None:
        """The rows must be in the order of their episodes.

        `played` are those episodes, for `progress_N2` and `action_choices_N`.
        """
        tokens, bounds = joined.tokens, joined.bounds
        trained = np.flatnonzero(tokens.loss_mask)
        given_row_N = np.searchsorted(bounds, trained, side="right") - 1
        with_loss, self.row_N = np.unique(given_row_N, return_inverse=True)
        spans = [slice(bounds[row], bounds[row + 1]) for row in with_loss.tolist()]
        self.rows = [tokens.ids[span] for span in spans]
        self.images = [joined.images(span.start, span.stop) for span in spans]
        """For each of `rows`, its images."""
        self.position_N = trained - np.array(bounds)[given_row_N]
        self.ids_N = tokens.ids[trained].astype(np.int64)
        self.sampled_N = tokens.sampled[trained].astype(bool)
        self.sampler_logprobs_N = tokens.logprobs[trained].astype(float)
        self.rewards_N = tokens.rewards[trained].astype(float)
        self.turn_ends_N = tokens.turn_ends[trained].astype(bool)
        self.turn_N = self.turn_ends_N.cumsum() - self.turn_ends_N
        """Turns count through the whole batch. An observation belongs to the reply after it."""
        self.reply_N = self.turn_N + self.row_N
        """A rising label for each reply. A summary is in the next reply's turn, but not in its row."""
        self.progress_N2 = np.zeros((len(trained), 2), dtype=np.int64)
        """How many turns the episode had before this one, and how many of them changed nothing."""
        if played:
            self.progress_N2 = _progress_by_turn(played)[self.turn_N]

        numbers: dict[Ids, int] = {(): 0}
        choices = np.zeros(len(tokens.ids), dtype=np.int64)
        for position, allowed in tokens.allowed.items():
            choices[position] = numbers.setdefault(allowed, len(numbers))
        self.choices_N = choices[trained]
        """For a restricted token, the index in `choices` of what it was drawn from; else 0."""
        self.action_choices_N = np.where(self.choices_N > 0, 0, NO_ACTION)
        """For a free token that chooses among listed actions, the index of their ids in `choices`.
        0 for any other token that chooses an action, and `NO_ACTION` for the rest."""
        sampled = np.flatnonzero(self.sampled_N)
        for start, stop, among in _action_choices(played):
            self.action_choices_N[sampled[start:stop]] = numbers.setdefault(among, len(numbers))
        self.choices = list(numbers)
        """Sets of ids. The first is empty."""

        owners_N = np.array(joined.episodes, dtype=np.int64)[given_row_N]
        episodes, self.episode_N = np.unique(owners_N, return_inverse=True)
        counts_E = np.bincount(self.episode_N[self.sampled_N], minlength=len(episodes))
        self.mask_ET = np.arange(counts_E.max(initial=0)) < counts_E[:, None]

    def __len__(self) -> int:
        return len(self.ids_N)

    def by_episode(self, values_N: Floats) -> Floats:
        """[N] -> [E, T]: the values of the sampled tokens, padded on the right."""
        values_ET = np.zeros(self.mask_ET.shape)
        values_ET[self.mask_ET] = values_N[self.sampled_N]
        return values_ET

    def by_token(self, values_ET: Floats) -> Floats:
        """[E, T] -> [N]. A trained observation token takes the value of the next sampled one.

        For example, with `sampled_N` = [1, 0, 0, 1], the values [[a, b]] become [a, b, b, b].
        """
        sampled_before_N = self.sampled_N.cumsum() - self.sampled_N
        values_N: Floats = values_ET[self.mask_ET][sampled_before_N]
        return values_N

    def logprob_gap(self, logprobs_N: Floats) -> float:
        """The mean absolute difference from the sampler's log-probs, in nats per sampled token."""
        gaps = np.abs(logprobs_N - self.sampler_logprobs_N)[self.sampled_N]
        return float(gaps.sum() / max(len(gaps), 1))


def _action_choices(episodes: Sequence[Episode]) -> Iterator[tuple[int, int, Ids]]:
    """Each turn's `choices`, with positions that count through all the sampled tokens."""
    before = 0
    for episode in episodes:
        for turn in episode.turns:
            before += len(turn.summary.reply.ids) if turn.summary else 0
            for choice in turn.choices:
                yield before + choice.start, before + choice.stop, choice.among
            before += len(turn.reply.ids)


def _progress_by_turn(episodes: Sequence[Episode]) -> Indices:
    progress = []
    for episode in episodes:
        wasted = 0
        for number, turn in enumerate(episode.turns):
            progress.append((number, wasted))
            wasted += not turn.outcome.effective
    return np.array(progress, dtype=np.int64)
