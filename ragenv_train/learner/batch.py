"""The rows of a step as flat arrays with one entry per trained token, episode by episode."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ragenv.rollout import Row
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.estimators import Experience


class About(NamedTuple):
    """What the learner needs to know of an episode besides its tokens."""

    group: int
    states: Sequence[Hashable] = ()
    """One label per turn."""
    first_call: int | None = None
    """For ASPO, if the episode qualifies."""
    has_loss: bool = True


class Batch:
    def __init__(self, rows: Sequence[Row], about: Sequence[About]) -> None:
        """`about[row.episode]` describes a row's episode. The rows of an episode must be in order."""
        rows = [row for row in rows if row.loss_mask.any()]
        self.rows = [row.ids for row in rows]

        def joined(name: str, dtype: type) -> NDArray[np.generic]:
            return np.concatenate([np.empty(0, dtype), *(getattr(row, name) for row in rows)])

        lengths = np.array([len(ids) for ids in self.rows], dtype=np.int64)
        trained = np.flatnonzero(joined("loss_mask", bool))
        self.row_N = np.repeat(np.arange(len(rows)), lengths)[trained]
        self.position_N = trained - (lengths.cumsum() - lengths)[self.row_N]
        self.ids_N = joined("ids", np.int64)[trained].astype(np.int64)
        self.sampled_N = joined("sampled", bool)[trained].astype(bool)
        self.sampler_logprobs_N = joined("logprobs", float)[trained].astype(float)
        self.rewards_N = joined("rewards", float)[trained].astype(float)
        self.turn_ends_N = joined("turn_ends", bool)[trained].astype(bool)
        self.allowed_N = [
            rows[row].allowed.get(position, ())
            for row, position in zip(self.row_N.tolist(), self.position_N.tolist(), strict=True)
        ]
        """The ids that a restricted token was chosen among; empty for a free one."""

        owners_N = np.array([row.episode for row in rows], dtype=np.int64)[self.row_N]
        episodes, self.episode_N = np.unique(owners_N, return_inverse=True)
        self.about_E = [about[episode] for episode in episodes]
        counts = np.bincount(self.episode_N[self.sampled_N], minlength=len(episodes))
        self.mask_ET = np.arange(counts.max(initial=0)) < counts[:, None]

    def __len__(self) -> int:
        return len(self.ids_N)

    def experience(self, rewards_N: Floats, values_N: Floats) -> Experience:
        """Estimators see only sampled tokens, so observations neither discount nor add to a return."""
        return Experience(
            self.by_episode(rewards_N),
            self.by_episode(values_N),
            self.mask_ET,
            self.by_episode(self.turn_ends_N.astype(float)) > 0,
            [about.group for about in self.about_E],
            [(about.group, state) for about in self.about_E for state in about.states],
        )

    def by_episode(self, values_N: Floats) -> Floats:
        """[N] -> [E, T]: the sampled tokens, padded on the right."""
        values_ET = np.zeros(self.mask_ET.shape)
        values_ET[self.mask_ET] = values_N[self.sampled_N]
        return values_ET

    def by_token(self, values_ET: Floats) -> Floats:
        """[E, T] -> [N]. A trained observation token takes the value of the next sampled one."""
        values_N: Floats = values_ET[self.mask_ET][self.sampled_N.cumsum() - self.sampled_N]
        return values_N
