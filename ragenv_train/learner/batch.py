"""The rows of a step as flat arrays with one entry per trained token, episode by episode."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ragenv.rollout import Row


class Batch:
    def __init__(self, rows: Sequence[Row], groups: Sequence[int]) -> None:
        """`groups[row.episode]` is a row's group. The rows of an episode must be in order."""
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
        self.allowed_N = [
            rows[row].allowed.get(position, ())
            for row, position in zip(self.row_N.tolist(), self.position_N.tolist(), strict=True)
        ]
        """The ids that a restricted token was chosen among; empty for a free one."""

        episodes, self.episode_N, counts = np.unique(
            np.array([row.episode for row in rows], dtype=np.int64)[self.row_N],
            return_inverse=True,
            return_counts=True,
        )
        self.groups_E = [groups[episode] for episode in episodes]
        self.mask_ET = np.arange(counts.max(initial=0)) < counts[:, None]

    def __len__(self) -> int:
        return len(self.ids_N)

    def by_episode(self, values_N: NDArray[np.float64]) -> NDArray[np.float64]:
        """[N] -> [E, T], padded on the right. Indexing with `mask_ET` undoes it."""
        values_ET = np.zeros(self.mask_ET.shape)
        values_ET[self.mask_ET] = values_N
        return values_ET
