"""Every token that the sampler has computed under the current weights, as one prefix tree."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ragenv_train.models.backbone import Backbone
from ragenv_train.models.layout import Branch, KeyValueStore


class Cursor:
    """A growing sequence, and the tree nodes of as much of it as has been computed."""

    def __init__(self, prompt: Sequence[int], capacity: int) -> None:
        self.ids = np.empty(capacity, dtype=np.int64)
        self.ids[: len(prompt)] = prompt
        self.nodes = np.empty(capacity, dtype=np.int64)
        self.length = len(prompt)
        self.computed = 0

    def append(self, id: int) -> None:
        self.ids[self.length] = id
        self.length += 1

    def follow(self, other: "Cursor") -> None:
        """Take the nodes of the prefix that the two share, which is quicker than looking them up."""
        both = min(self.length, other.computed)
        differs = self.ids[:both] != other.ids[:both]
        first = int(differs.argmax())
        self.computed = common = first if differs[first] else both
        self.nodes[:common] = other.nodes[:common]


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
                cursor.follow(cursors[number - 1])
            if (branch := self._extend(cursor)) is None:
                continue
            if branches and cost + self._backbone.cost(branch) > self._tokens_per_pass:
                self._compute(branches)
                branches, cost = [], 0
            branches.append(branch)
            cost += self._backbone.cost(branch)
        if branches:
            self._compute(branches)

    def _extend(self, cursor: Cursor) -> Branch | None:
        children, known = self._children, len(self._children)
        node = int(cursor.nodes[cursor.computed - 1]) if cursor.computed else -1
        path = [
            node := children.setdefault((node, id), len(children))
            for id in cursor.ids[cursor.computed : cursor.length].tolist()
        ]
        cursor.nodes[cursor.computed : cursor.length] = path
        cursor.computed = stop = cursor.length
        new = len(children) - known
        return Branch(cursor.ids[:stop], cursor.nodes[:stop], stop - new) if new else None

    def _compute(self, branches: list[Branch]) -> None:
        first = int(branches[0].nodes[branches[0].start])
        self._store.write("hidden", first, self._backbone(branches, self._store))
