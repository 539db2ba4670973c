"""Packs rows into prefix trees of bounded size.

Sorting the rows puts relatives side by side. Each row then adds only what follows its common
prefix with the row before, which lays the tree out depth first. For example, the rows
ABC, ABD and AE become the five nodes A B C D E, and their branches are 0 1 2, 0 1 3 and 0 4.
Rows are compared by their `prefix_keys`, so that they part where their images differ.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ragenv.chat.message import PlacedImages
from ragenv_train.learner.batch import Batch, Indices
from ragenv_train.models.layout import Branch, prefix_keys, shared_length


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass. A node can predict the tokens of many episodes."""

    branches: list[Branch]
    tokens: Indices
    """The batch's trained tokens that this pass scores."""
    nodes: Indices
    """For each of them, the node whose hidden state predicts it."""
    is_filler: bool = False
    """True for a pass that a rank runs only to keep in step with the others. It has no weight."""

    def filler(self) -> "MicroBatch":
        """The smallest pass that can be made from this one."""
        node = np.zeros(1, dtype=np.int64)
        branch = Branch(self.branches[0].ids[:1], node, 0)
        return MicroBatch([branch], self.tokens[:1], node, is_filler=True)

    def store(self, values_N: NDArray[np.float64], values: Tensor) -> None:
        """Put what this pass gave for its tokens into an array over the whole batch."""
        if not self.is_filler:
            values_N[self.tokens] = values.detach().cpu().double().numpy()

    @property
    def size(self) -> int:
        return sum(len(branch.ids) - branch.start for branch in self.branches)


def pack(batch: Batch, tokens: Indices, budget: int, shared: bool) -> list[MicroBatch]:
    """Cover `tokens` (ascending) with passes of at most `budget` tokens; a longer row goes alone.

    Without `shared`, a pass is charged for its rows in full, as padded rows cost that much.
    """
    rows, row_of_token = np.unique(batch.row_N[tokens], return_inverse=True)
    # Nothing is predicted from a row's last token, so rows that differ only there are one input.
    keys_of = {row: prefix_keys(batch.rows[row], batch.images[row])[:-1] for row in rows.tolist()}
    keys = [row_keys.tobytes() for row_keys in keys_of.values()]
    row_of_input = dict(zip(keys, rows.tolist(), strict=True))
    inputs = {key: number for number, key in enumerate(sorted(row_of_input))}
    input_of_token = np.array([inputs[key] for key in keys], dtype=np.int64)[row_of_token]
    by_input = tokens[np.argsort(input_of_token, kind="stable")]
    bounds = [0, *np.bincount(input_of_token).cumsum().tolist()]

    trees = [_Tree()]
    for key, (start, stop) in zip(inputs, pairwise(bounds), strict=True):
        row = row_of_input[key]
        ids, row_keys = batch.rows[row][:-1].copy(), keys_of[row]
        if trees[-1].branches and trees[-1].cost_with(row_keys, shared) > budget:
            trees.append(_Tree())
        served = by_input[start:stop]
        trees[-1].add(ids, batch.images[row], row_keys, served, batch.position_N[served] - 1)
    return [
        MicroBatch(tree.branches, np.concatenate(tree.tokens), np.concatenate(tree.nodes))
        for tree in trees
        if tree.branches
    ]


class _Tree:
    def __init__(self) -> None:
        self.branches: list[Branch] = []
        self.tokens: list[Indices] = []
        self.nodes: list[Indices] = []
        self._size = self._depth = 0
        self._last_keys: Indices = np.zeros(0, dtype=np.int64)

    def cost_with(self, keys: Indices, shared: bool) -> int:
        if shared:
            return self._size + len(keys) - shared_length(self._last_keys, keys)
        return (len(self.branches) + 1) * max(self._depth, len(keys))

    def add(
        self, ids: Indices, images: PlacedImages, keys: Indices, tokens: Indices, positions: Indices
    ) -> None:
        common = shared_length(self._last_keys, keys)
        self._last_keys = keys
        nodes = np.arange(len(ids)) + self._size - common
        if common:
            nodes[:common] = self.branches[-1].nodes[:common]
        self.branches.append(Branch(ids, nodes, common, images))
        self.tokens.append(tokens)
        self.nodes.append(nodes[positions])
        self._size += len(ids) - common
        self._depth = max(self._depth, len(ids))
