"""The rows of a step as flat arrays with one entry per trained token, episode by episode."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.rollout import Row
from ragenv.rollout.episode import Ids
from ragenv_train.algorithms.advantages import Floats

Indices = NDArray[np.int64]


class Batch:
    """N is the number of trained tokens, E of episodes, and T of the most sampled tokens in one.

    For example, two rows with the loss masks [0, 1, 1] and [0, 0, 1] give N = 3,
    `row_N` = [0, 0, 1] and `position_N` = [1, 2, 2].
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        """The rows must be in the order of their episodes."""
        rows = [row for row in rows if row.loss_mask.any()]
        self.rows = [row.ids for row in rows]

        def joined(name: str, dtype: type) -> NDArray[np.generic]:
            return np.concatenate([np.empty(0, dtype), *(getattr(row, name) for row in rows)])

        lengths = np.array([len(ids) for ids in self.rows], dtype=np.int64)
        starts = lengths.cumsum() - lengths
        trained = np.flatnonzero(joined("loss_mask", bool))
        self.row_N = np.repeat(np.arange(len(rows)), lengths)[trained]
        self.position_N = trained - starts[self.row_N]
        self.ids_N = joined("ids", np.int64)[trained].astype(np.int64)
        self.sampled_N = joined("sampled", bool)[trained].astype(bool)
        self.sampler_logprobs_N = joined("logprobs", float)[trained].astype(float)
        self.rewards_N = joined("rewards", float)[trained].astype(float)
        self.turn_ends_N = joined("turn_ends", bool)[trained].astype(bool)
        numbers: dict[Ids, int] = {(): 0}
        choices = np.zeros(lengths.sum(), dtype=np.int64)
        for row, start in zip(rows, starts.tolist(), strict=True):
            for position, allowed in row.allowed.items():
                choices[start + position] = numbers.setdefault(allowed, len(numbers))
        self.choices = list(numbers)
        """Each set of ids that a restricted token was chosen among. The first is empty."""
        self.choices_N = choices[trained]
        """An index into `choices`; 0 for a free token."""

        owners_N = np.array([row.episode for row in rows], dtype=np.int64)[self.row_N]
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
