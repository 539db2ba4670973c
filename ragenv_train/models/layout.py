"""How a pass over a prefix tree is cut into blocks.

The tokens of a forward pass form one row in which every shared prefix appears once. Queries are cut
into blocks, and each block reads only the keys of its ancestors, so the cost grows with tokens x depth
and not with the square of the row. The examples in this module share one tree of six tokens:

    depth  0   1   2   3      nodes of the branch   start
           0 - 1 - 2          [0, 1, 2]             0
           |   + - 3 - 4      [0, 1, 3, 4]          2
           + - 5              [0, 5]                1
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ragenv.chat.message import PlacedImages
from ragenv_train.models.store import KeyValueStore

_KEYS_PER_DEPTH = {"cpu": 1.4, "cuda": 4.0}  # A block's keys, over the depth of the deepest branch.
_GATHER_COST = 10  # Gathering a key costs about as much as this many queries reading it.
_USUAL_PADDING = 1.3  # Slots for each token, in blocks that span branches.
_KEY_ALIGNMENT = 16  # CUDA's fused kernels copy a mask whose rows are not aligned.


class Branch(NamedTuple):
    """A sequence whose tokens from `start` on are computed in this pass.

    `nodes[i]` is the tree node of its i-th token. New nodes are numbered in the order of the pass.
    """

    ids: NDArray[np.int64]
    nodes: NDArray[np.int64]
    start: int
    images: PlacedImages = ()


@dataclass
class TreeLayout:
    """Which keys each block of queries reads. B blocks, each padded to Q queries and K keys.

    If blocks start at the tokens 0, 3 and 5, `queries` is [[0, 1, 2], [3, 4, 4], [5, 5, 5]], and
    `slots` is [0, 1, 2, 3, 4, 6]: it skips the padding.
    """

    positions: Tensor  # [tokens] depth of each new token
    queries: Tensor  # [B, Q] the token in each slot; a block's last one fills the spare slots
    slots: Tensor  # [tokens] each token's place in `queries`, flattened
    keys: Tensor  # [B, K] node numbers
    key_depths: Tensor  # [B, K]
    visible: Tensor  # [B, Q, K]
    first_node: int  # the node of the first new token
    store: KeyValueStore | None
    _cache: dict[object, Tensor] = field(default_factory=dict)  # masks and indices, for all layers

    def bias(self, window: int | None, dtype: torch.dtype, repeats: int = 1) -> Tensor:
        """`visible` as an additive mask [B, 1, repeats * Q, K]."""
        name = (window, dtype, repeats)
        if name not in self._cache:
            visible = self.visible
            if window:
                depths = self.positions[self.queries]
                visible = visible & (depths[:, :, None] - window < self.key_depths[:, None])
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -np.inf)[:, None]
            self._cache[name] = bias if repeats == 1 else bias.repeat(1, 1, repeats, 1)
        return self._cache[name]

    def for_queries(self, tokens: Tensor) -> "TreeLayout":
        """The same blocks of keys, with queries for the ascending `tokens` alone.

        Those are numbered anew from 0. The tokens [1, 2, 5] give the `queries` [[0, 1], [2, 2], [2, 2]].
        A block without any still computes its spare slots.
        """
        blocks, size = self.queries.shape
        block, old_place = self.slots[tokens] // size, self.slots[tokens] % size
        bounds = torch.searchsorted(block, torch.arange(blocks + 1, device=block.device))
        new_size = int(bounds.diff().max())
        queries = bounds[:-1, None] + torch.arange(new_size, device=block.device)
        queries = queries.clamp(max=len(tokens) - 1)
        place = torch.arange(len(tokens), device=block.device) - bounds[block]
        visible = self.visible.new_ones(blocks, new_size, self.visible.shape[2])
        visible[block, place] = self.visible[block, old_place]
        return replace(
            self,
            positions=self.positions[tokens],
            queries=queries,
            slots=block * new_size + place,
            visible=visible,
            _cache={},
        )

    def to_blocks(self, queries: Tensor) -> Tensor:
        """[tokens, heads, D] -> [B, heads, Q, D]."""
        return self._gather("queries", self.queries, queries)

    def with_ancestors(self, name: object, rows: Tensor) -> Tensor:
        """The new tokens' keys or values [tokens, heads, D] -> all that blocks read [B, heads, K, D].

        With a store, `rows` are added to its buffer `name`, which has those of earlier passes.
        """
        if self.store is not None:
            rows = self.store.write(name, self.first_node, rows)
        return self._gather("keys", self.keys, rows)

    def _gather(self, name: str, table: Tensor, rows: Tensor) -> Tensor:
        """Rows [N, heads, D] and a table of row numbers [B, W] -> [B, heads, W, D], in one copy.

        Flattened, head h of row t is row t * heads + h. With 2 heads, the block [3, 4, 4] takes the
        rows [[6, 8, 8], [7, 9, 9]].
        """
        heads = rows.shape[1]
        if (name, heads) not in self._cache:
            head = torch.arange(heads, device=rows.device)[:, None]
            self._cache[name, heads] = table[:, None] * heads + head
        index = self._cache[name, heads]
        return rows.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, -1)

    def from_blocks(self, blocks: Tensor) -> Tensor:
        """[B, heads, Q, D] -> [tokens, heads, D], in one copy.

        Flattened, head h at place q of block b is row (b * heads + h) * Q + q. With 2 heads and Q = 3,
        slot 4 is place 1 of block 1, and takes the rows [7, 10].
        """
        _, heads, size, _ = blocks.shape
        if ("slots", heads) not in self._cache:
            slots = self.slots[:, None]
            head = torch.arange(heads, device=blocks.device)
            self._cache["slots", heads] = (slots // size * heads + head) * size + slots % size
        index = self._cache["slots", heads]
        return blocks.flatten(0, 2).index_select(0, index.flatten()).view(*index.shape, -1)


def prefix_keys(ids: NDArray[np.int64], images: PlacedImages) -> NDArray[np.int64]:
    """Sequences share a prefix as far as their keys are equal. A token's key is usually its id.

    All images have the same ids, so an image's first token gets a negative key from the image's hash.
    """
    if not images:
        return ids
    keys = ids.copy()
    for image, start, _ in images:
        keys[start] = ~(int(image.id, 16) >> 1)
    return keys


def shared_length(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    """The length of their common prefix: [5, 6, 8, 9] and [5, 6, 7] share two tokens."""
    overlap = min(len(one), len(other))
    differences = np.flatnonzero(one[:overlap] != other[:overlap])
    return int(differences[0]) if len(differences) else overlap


def new_depths(branches: Sequence[Branch]) -> NDArray[np.int64]:
    """The depth of each token of the pass: [0, 1, 2, 2, 3, 1]."""
    return np.concatenate([np.arange(start, len(nodes)) for _, nodes, start, _ in branches])


def lay_out(
    branches: Sequence[Branch],
    device: torch.device,
    store: KeyValueStore | None = None,
    max_queries: int = 512,
) -> TreeLayout:
    """Plan one pass. Neighbouring branches should be close relatives, as in depth-first order."""
    positions = new_depths(branches)
    max_queries = min(max(_deepest(branches) // 6, 48), max_queries)
    keys_per_depth = _KEYS_PER_DEPTH[device.type]
    size = _size_if_blocks_stay_apart(branches, max_queries, keys_per_depth)
    if size:
        bounds, keys, key_depths, visible = _blocks_within_branches(branches, positions, size)
    else:
        bounds = _balanced_bounds(branches, max_queries, keys_per_depth)
        keys, key_depths, visible = _blocks_across_branches(branches, positions, bounds)
    size = visible.shape[1]
    tokens = bounds[:-1, None] + np.arange(size)  # They run on past the end of a short block.
    stops = bounds[1:, None]
    return TreeLayout(
        positions=torch.from_numpy(positions).to(device),
        queries=torch.from_numpy(np.minimum(tokens, stops - 1)).to(device),
        slots=torch.from_numpy(np.flatnonzero(tokens < stops)).to(device),
        keys=torch.from_numpy(keys).to(device),
        key_depths=torch.from_numpy(key_depths).to(device),
        visible=torch.from_numpy(visible).to(device),
        first_node=int(branches[0].nodes[branches[0].start]),
        store=store,
    )


def _deepest(branches: Sequence[Branch]) -> int:
    return max(len(branch.nodes) for branch in branches)


def aligned(keys: int) -> int:
    return math.ceil(keys / _KEY_ALIGNMENT) * _KEY_ALIGNMENT


def _size_if_blocks_stay_apart(
    branches: Sequence[Branch], max_queries: int, keys_per_depth: float
) -> int | None:
    """The best number of queries for blocks that each lie within a branch, if those cost less.

    Such a block reads no keys in vain. But a branch with few new tokens gathers its whole path for them.
    """
    counts = np.array([len(nodes) - start for _, nodes, start, _ in branches])
    sizes = np.arange(1, min(max_queries, counts.max()) + 1)
    costs = np.ceil(counts / sizes[:, None]).sum(1) * (sizes + _GATHER_COST)
    across = keys_per_depth * counts.sum() * (_USUAL_PADDING + _GATHER_COST / max_queries)
    return int(sizes[costs.argmin()]) if costs.min() < across else None


def _blocks_within_branches(
    branches: Sequence[Branch], positions: NDArray[np.int64], size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """The bounds, keys, key depths and visibility of blocks whose keys are their branch's path."""
    counts = np.array([len(nodes) - start for _, nodes, start, _ in branches])
    owners = np.arange(len(branches)).repeat(counts)  # [0, 0, 0, 1, 1, 2]
    within_branch = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    bounds = np.append(np.flatnonzero(within_branch % size == 0), len(owners))
    paths = np.zeros((len(branches), aligned(_deepest(branches))), dtype=np.int64)
    for path, branch in zip(paths, branches, strict=True):
        path[: len(branch.nodes)] = branch.nodes
    tokens = np.minimum(bounds[:-1, None] + np.arange(size), bounds[1:, None] - 1)
    depths = np.arange(paths.shape[1])
    visible = depths <= positions[tokens][:, :, None]
    keys = paths[owners[bounds[:-1]]]
    return bounds, keys, np.tile(depths, (len(keys), 1)), visible


def _blocks_across_branches(
    branches: Sequence[Branch], positions: NDArray[np.int64], bounds: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """The keys, key depths and visibility of blocks that each read a shared prefix once."""
    counts = [len(nodes) - start for _, nodes, start, _ in branches]
    owners = np.arange(len(branches)).repeat(counts)
    blocks = [
        _block_keys(branches, owners[start:stop], positions[start:stop])
        for start, stop in itertools.pairwise(bounds)
    ]
    size = int(np.diff(bounds).max())
    width = aligned(max(len(nodes) for nodes, _, _ in blocks))
    keys, key_depths = np.zeros((2, len(blocks), width), dtype=np.int64)
    visible = np.zeros((len(blocks), size, width), dtype=bool)
    for index, (nodes, depths, sees) in enumerate(blocks):
        keys[index, : len(nodes)] = nodes
        key_depths[index, : len(nodes)] = depths
        visible[index, : len(sees), : len(nodes)] = sees
        visible[index, len(sees) :, : len(nodes)] = sees[-1]  # Seeing nothing would give NaN.
    return keys, key_depths, visible


def _balanced_bounds(
    branches: Sequence[Branch], max_queries: int, keys_per_depth: float
) -> NDArray[np.int64]:
    """Block bounds such that padding all blocks to the longest at most doubles the tokens.

    [0, 8, 9, 10] pads 10 tokens to 3 x 8, so they are cut again, at most 4 long: [0, 4, 8, 9, 10].
    """
    deepest = _deepest(branches)
    while True:
        bounds = np.array(_block_bounds(branches, max_queries, keys_per_depth * deepest))
        sizes = np.diff(bounds)
        if len(sizes) * sizes.max() <= 2 * bounds[-1]:
            return bounds
        max_queries = int(sizes.max()) // 2


def _block_bounds(branches: Sequence[Branch], max_queries: int, max_keys: float) -> list[int]:
    """The token at which each block starts, and then the number of tokens.

    Long blocks gather a shared prefix less often, but each query pays for all the keys of its block.
    So a block ends when it is full, and also before a branch that would take it past `max_keys`.
    With 4 queries to a block, the example gives [0, 4, 6]. With only 4 keys as well it gives
    [0, 3, 5, 6], since two neighbouring branches have 5 nodes between them.
    """
    bounds = [0]
    tokens = 0  # in the branches so far
    keys = 0  # of the last block, at most
    previous = branches[0].nodes[:0]
    for _, nodes, start, _ in branches:
        new_tokens = len(nodes) - start
        overlap = min(len(previous), start)
        added_keys = len(nodes) - int(np.count_nonzero(previous[:overlap] == nodes[:overlap]))
        in_later_blocks = max(0, new_tokens - max_queries)
        if tokens > bounds[-1] and keys + added_keys - in_later_blocks > max_keys:
            bounds.append(tokens)
        starts_block = tokens == bounds[-1]
        tokens += new_tokens
        full_block_ends = range(bounds[-1] + max_queries, tokens + 1, max_queries)
        bounds += full_block_ends
        keys = len(nodes) if starts_block or full_block_ends else keys + added_keys
        previous = nodes
    return bounds if tokens == bounds[-1] else [*bounds, tokens]


def _block_keys(
    branches: Sequence[Branch], owners: NDArray[np.int64], positions: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """The nodes that a block reads [K], their depths [K], and which query sees which [Q, K].

    `owners` and `positions` are the branch and the depth of each query. A node has one depth, so in a
    table of paths it repeats only within a column, and sorting finds that. For the tokens 4 and 5:

        table          ranked         nodes    0  1  5  3  4     token 4 sees  x  x  .  x  x
        0  1  3  4     0  1 -1 -1     depths   0  1  1  2  3     token 5 sees  x  .  x  .  .
        0  5 -1 -1     0  5  3  4
    """
    paths = [branch.nodes for branch in branches[owners[0] : owners[-1] + 1]]
    paths[-1] = paths[-1][: positions[-1] + 1]  # The rest of it is in the next block.
    table = np.full((len(paths), max(map(len, paths))), -1)
    for row, path in zip(table, paths, strict=True):
        row[: len(path)] = path
    ranked = np.sort(table, axis=0)
    distinct = ranked >= 0
    distinct[1:] &= ranked[1:] != ranked[:-1]
    nodes = ranked[distinct]
    depths = np.nonzero(distinct)[1]
    on_path = table[:, depths] == nodes  # [paths, K]
    return nodes, depths, on_path[owners - owners[0]] & (depths <= positions[:, None])
