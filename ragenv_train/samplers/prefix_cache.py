"""Every token that the sampler has computed under the current weights, as one prefix tree.

Nodes are numbered as they are added. After the sequences [5, 6, 7] and [5, 6, 8, 9] the tree, as
(parent, token): node, is {(-1, 5): 0, (0, 6): 1, (1, 7): 2, (1, 8): 3, (3, 9): 4}.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ragenv_train.models.backbone import Backbone
from ragenv_train.models.layout import Branch, KeyValueStore

_ROOT = -1


class Cursor:
    """A growing sequence, `ids[:length]`, and the tree nodes of its first `computed` tokens."""

    def __init__(self, prompt: Sequence[int], capacity: int) -> None:
        self.ids = np.empty(capacity, dtype=np.int64)
        self.ids[: len(prompt)] = prompt
        self.nodes = np.empty(capacity, dtype=np.int64)
        self.length = len(prompt)
        self.computed = 0

    def append(self, id: int) -> None:
        self.ids[self.length] = id
        self.length += 1

    def copy_shared_prefix(self, other: "Cursor") -> None:
        """Take the nodes of the prefix that the two share, which is quicker than looking them up.

        [5, 6, 8, 9] and [5, 6, 7] differ at [False, False, True], so they share two nodes.
        """
        overlap = min(self.length, other.computed)
        differs = self.ids[:overlap] != other.ids[:overlap]
        first = int(differs.argmax())  # It is also 0 if none differs.
        self.computed = first if differs[first] else overlap
        self.nodes[: self.computed] = other.nodes[: self.computed]


class PrefixCache:
    """A group's prompt and an episode's earlier turns are computed and stored once."""

    def __init__(self, backbone: Backbone, tokens_per_pass: int) -> None:
        self._backbone = backbone
        self._tokens_per_pass = tokens_per_pass
        self._children: dict[tuple[int, int], int] = {}
        self._store = KeyValueStore()

    def __len__(self) -> int:
        return len(self._children)

    def advance(self, cursors: Sequence[Cursor]) -> list[int]:
        """Compute what is new in each sequence, and return the node at the end of each."""
        # Single tokens and whole prompts want different block sizes, so they go in separate passes.
        decoding = [cursor for cursor in cursors if cursor.computed]
        starting = [cursor for cursor in cursors if not cursor.computed]
        self._advance(decoding)
        self._advance(starting)
        return [int(cursor.nodes[cursor.length - 1]) for cursor in cursors]

    def hidden(self, nodes: list[int]) -> Tensor:
        return self._store.read("hidden")[nodes]

    def _advance(self, cursors: Sequence[Cursor]) -> None:
        branches: list[Branch] = []
        cost = 0
        for number, cursor in enumerate(cursors):
            if number and not cursor.computed:
                cursor.copy_shared_prefix(cursors[number - 1])
            branch = self._insert(cursor)
            if branch is None:
                continue
            if branches and cost + self._backbone.cost(branch) > self._tokens_per_pass:
                self._compute(branches)
                branches = []
                cost = 0
            branches.append(branch)
            cost += self._backbone.cost(branch)
        if branches:
            self._compute(branches)

    def _insert(self, cursor: Cursor) -> Branch | None:
        """Add a sequence to the tree. If that made nodes, return the branch that computes them.

        New nodes come last: after [5, 6, 7], [5, 6, 8, 9] has the nodes [0, 1, 3, 4] and `start` 2.
        """
        children = self._children
        known_nodes = len(children)
        node = int(cursor.nodes[cursor.computed - 1]) if cursor.computed else _ROOT
        path = []
        for token in cursor.ids[cursor.computed : cursor.length].tolist():
            node = children.setdefault((node, token), len(children))
            path.append(node)
        cursor.nodes[cursor.computed : cursor.length] = path
        cursor.computed = stop = cursor.length
        start = stop - (len(children) - known_nodes)
        return Branch(cursor.ids[:stop], cursor.nodes[:stop], start) if start < stop else None

    def _compute(self, branches: list[Branch]) -> None:
        first = int(branches[0].nodes[branches[0].start])
        self._store.write("hidden", first, self._backbone(branches, self._store))
