"""The tokens that the sampler has computed under the current weights, as one prefix tree.

Nodes are numbered as they are added. After the sequences [5, 6, 7] and [5, 6, 8, 9] the tree, as
(parent, key): node, is {(-1, 5): 0, (0, 6): 1, (1, 7): 2, (1, 8): 3, (3, 9): 4}. A token's key is its
id, except at the start of an image: see `prefix_keys`.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from ragenv_train.models.backbone import Backbone
from ragenv_train.models.layout import Branch, TreeLayout, lay_out
from ragenv_train.models.store import KeyValueStore
from ragenv_train.samplers.cursor import Cursor, first_half, longest_first
from ragenv_train.samplers.decoding import DecodingPlan, steps_per_plan

_ROOT = -1

# Shares of the tree's limit.
_BATCH_SHARE = 3 / 4  # For the sequences that advance together. The rest keeps evictions rare.
PLAN_SHARE = 1 / 3  # For a decoding plan's copies, which come on top of the tree.


class PrefixCache:
    """A group's prompt and an episode's earlier turns are computed and stored once.

    The tree holds at most `limit` tokens. No single sequence may be longer.
    """

    def __init__(self, backbone: Backbone, limit: int, tokens_per_pass: int) -> None:
        self._backbone = backbone
        self._limit = limit
        self._tokens_per_pass = tokens_per_pass
        self._children: dict[tuple[int, int], int] = {}
        self._store = KeyValueStore(limit)
        self._plan: DecodingPlan | None = None

    def advance(self, cursors: Sequence[Cursor]) -> dict[Cursor, int]:
        """Decode one more token under the plan. Without a plan, prompts go before a new one."""
        batch = [cursor for cursor in cursors if cursor.slot is not None]
        if not self._can_go_on(batch):
            self._plan = None
            for cursor in batch:
                cursor.slot = None
            batch = self._make_room(cursors)
            if prompts := [cursor for cursor in batch if not _lacks_one_token(cursor)]:
                self._prefill(prompts)
                return _last_nodes(prompts)
            batch = self._make_plan(batch)
        self._decode(batch)
        return _last_nodes(batch)

    def hidden(self, states: list[int]) -> Tensor:
        return self._store.read("hidden")[states]

    def _can_go_on(self, batch: list[Cursor]) -> bool:
        """A finished reply's slot still costs attention, so a plan ends when half have finished."""
        plan = self._plan
        if plan is None or not plan.steps_left or 2 * len(batch) <= plan.replies:
            return False
        return all(map(_lacks_one_token, batch))

    def _make_room(self, cursors: Sequence[Cursor]) -> list[Cursor]:
        """Choose sequences that fit in the tree together, and evict others if they need the room."""
        batch = _relatives_together(cursors)
        for previous, cursor in zip([None, *batch], batch, strict=False):
            self._look_up(cursor, previous)
        steps = steps_per_plan(batch)
        lacking = sum(cursor.length - cursor.computed + steps for cursor in batch)
        if len(self._children) + lacking <= self._limit:
            return batch

        def room_for(sequences: list[Cursor]) -> int:
            return _distinct(sequences) + steps * len(sequences)

        batch = longest_first(batch)
        while len(batch) > 1 and room_for(batch) > self._limit * _BATCH_SHARE:
            batch = first_half(batch)
        kept = np.unique(np.concatenate([cursor.nodes[: cursor.computed] for cursor in batch]))
        other_nodes = len(self._children) - len(kept)
        if other_nodes + room_for(batch) > self._limit:
            self._evict_all_but(kept.tolist())
            for cursor in cursors:
                cursor.forget()
            for cursor in batch:
                self._look_up(cursor, None)
        return _relatives_together(batch)

    def _evict_all_but(self, kept: list[int]) -> None:
        """Keeping the nodes [0, 1, 3] numbers them 0, 1 and 2."""
        numbers = {_ROOT: _ROOT} | {node: number for number, node in enumerate(kept)}
        self._children = {
            (numbers[parent], key): numbers[node]
            for (parent, key), node in self._children.items()
            if node in numbers
        }
        self._store.keep(np.array(kept, dtype=np.int64))

    def _look_up(self, cursor: Cursor, relative: Cursor | None) -> None:
        """Find a new sequence's prefix in the tree. Copying a relative's nodes is the quicker part."""
        if cursor.computed:
            return
        if relative is not None:
            cursor.computed = min(cursor.shared_length(relative), relative.computed)
            cursor.nodes[: cursor.computed] = relative.nodes[: cursor.computed]
        node = int(cursor.nodes[cursor.computed - 1]) if cursor.computed else _ROOT
        path = []
        for key in cursor.keys[cursor.computed : cursor.length].tolist():
            if (node, key) not in self._children:
                break
            node = self._children[node, key]
            path.append(node)
        cursor.nodes[cursor.computed : cursor.computed + len(path)] = path
        cursor.computed += len(path)

    def _prefill(self, cursors: list[Cursor]) -> None:
        branches: list[Branch] = []
        tokens = 0
        inserted = [branch for cursor in cursors if (branch := self._insert(cursor))]
        for branch in _in_pieces(inserted, self._tokens_per_pass):
            new_tokens = len(branch.ids) - branch.start
            if branches and tokens + new_tokens > self._tokens_per_pass:
                self._compute(branches, lay_out(branches, self._backbone.device, self._store))
                branches = []
                tokens = 0
            branches.append(branch)
            tokens += new_tokens
        if branches:
            self._compute(branches, lay_out(branches, self._backbone.device, self._store))

    def _make_plan(self, batch: list[Cursor]) -> list[Cursor]:
        """Plan for as many of the sequences as fit, and return those."""
        while True:
            self._plan = DecodingPlan(batch, self._store, self._backbone.device)
            fits = self._plan.tokens <= self._limit * PLAN_SHARE
            if len(batch) == 1 or (fits and len(batch) <= self._tokens_per_pass):
                return batch
            for cursor in batch:
                cursor.slot = None
            batch = _relatives_together(first_half(longest_first(batch)))

    def _decode(self, batch: list[Cursor]) -> None:
        assert self._plan is not None
        new = {cursor: branch for cursor in batch if (branch := self._insert(cursor))}
        if layout := self._plan.step(batch, list(new)):
            self._compute(list(new.values()), layout)

    def _insert(self, cursor: Cursor) -> Branch | None:
        """Add a sequence to the tree. If that made nodes, return the branch that computes them.

        New nodes come last: after [5, 6, 7], [5, 6, 8, 9] has the nodes [0, 1, 3, 4] and `start` 2.
        """
        children = self._children
        known_nodes = len(children)
        node = int(cursor.nodes[cursor.computed - 1]) if cursor.computed else _ROOT
        path = []
        for key in cursor.keys[cursor.computed : cursor.length].tolist():
            node = children.setdefault((node, key), len(children))
            path.append(node)
        cursor.nodes[cursor.computed : cursor.length] = path
        cursor.computed = stop = cursor.length
        start = stop - (len(children) - known_nodes)
        if start == stop:
            return None
        return Branch(cursor.ids[:stop], cursor.nodes[:stop], start, cursor.images)

    def _compute(self, branches: list[Branch], layout: TreeLayout) -> None:
        self._store.write("hidden", layout.first_node, self._backbone(branches, layout))


def _in_pieces(branches: list[Branch], size: int) -> Iterator[Branch]:
    """The same nodes in the same order, in branches that each compute at most `size` tokens."""
    for ids, nodes, first, images in branches:
        for start in range(first, len(ids), size):
            yield Branch(ids[: start + size], nodes[: start + size], start, images)


def _lacks_one_token(cursor: Cursor) -> bool:
    """Whether it is a reply under way, of which only the token just drawn is not computed."""
    return 0 < cursor.computed == cursor.length - 1 and cursor.length < len(cursor.ids)


def _last_nodes(cursors: list[Cursor]) -> dict[Cursor, int]:
    return {cursor: int(cursor.nodes[cursor.length - 1]) for cursor in cursors}


def _relatives_together(cursors: Sequence[Cursor]) -> list[Cursor]:
    return sorted(cursors, key=lambda cursor: cursor.keys[: cursor.length].tobytes())


def _distinct(cursors: list[Cursor]) -> int:
    """How many nodes the sequences have between them."""
    neighbours = itertools.pairwise(_relatives_together(cursors))
    shared = sum(cursor.shared_length(previous) for previous, cursor in neighbours)
    return sum(cursor.length for cursor in cursors) - shared
