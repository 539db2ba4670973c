"""How a pass over a prefix tree is cut into blocks.

The tokens of a forward pass form one row in which every shared prefix appears once. Queries are cut
into blocks, and each block reads only the keys of its own ancestors, so the cost grows with
tokens x depth and not with the square of the row. The sampler adds a `KeyValueStore`, which holds the
ancestors that earlier passes computed.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SLACK = {"cpu": 1.4, "cuda": 4.0}
_KEY_ALIGNMENT = 16  # CUDA's fused kernels copy a mask whose rows are not aligned.


class Branch(NamedTuple):
    """A sequence whose tokens from `start` on are computed in this pass.

    `nodes[i]` is the tree node of its i-th token. New nodes are numbered in the order of the pass.
    """

    ids: NDArray[np.int64]
    nodes: NDArray[np.int64]
    start: int


class KeyValueStore:
    """Per-node tensors from earlier passes, in buffers that grow by doubling."""

    def __init__(self) -> None:
        self._buffers: dict[object, Tensor] = {}

    def write(self, name: object, first: int, rows: Tensor) -> Tensor:
        """Store `rows` for the nodes from `first` on, and return the buffer of all nodes."""
        stop = first + len(rows)
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < stop:
            grown = rows.new_empty((1 << stop.bit_length(), *rows.shape[1:]))
            if buffer is not None:
                grown[:first] = buffer[:first]
            buffer = self._buffers[name] = grown
        buffer[first:stop] = rows
        return buffer

    def read(self, name: object) -> Tensor:
        return self._buffers[name]


@dataclass
class TreeLayout:
    """Which keys each block of queries reads. B blocks, Q queries and K keys per block."""

    positions: Tensor  # [tokens] depth of each new token
    queries: Tensor  # [B, Q] the token in each slot; a block's last one fills the spare slots
    slots: Tensor  # [tokens] each token's place in `queries`, flattened
    keys: Tensor  # [B, K] node numbers
    key_depths: Tensor  # [B, K]
    visible: Tensor  # [B, Q, K]
    first_node: int
    store: KeyValueStore | None
    windowed: bool = False
    """Whether any layer has asked for a sliding window."""
    _shared: dict[object, Tensor] = field(default_factory=dict)
    """What is built once for all layers."""

    def bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """`visible` as an additive mask [B, 1, Q, K]."""
        if (name := (window, dtype)) not in self._shared:
            visible = self.visible
            if window:
                self.windowed = True
                depths = self.positions[self.queries]
                visible = visible & (depths[:, :, None] - window < self.key_depths[:, None])
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -np.inf)
            self._shared[name] = bias[:, None]
        return self._shared[name]

    def repeated_bias(self, times: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """[B, 1, times * Q, K]"""
        if (name := (times, window, dtype)) not in self._shared:
            self._shared[name] = self.bias(window, dtype).repeat(1, 1, times, 1)
        return self._shared[name]

    def pick(self, which: Literal["queries", "keys"], rows: Tensor) -> Tensor:
        """Rows [tokens or nodes, heads, D] -> [B, heads, Q or K, D], in one copy."""
        heads = rows.shape[1]
        if (name := (which, heads)) not in self._shared:
            offsets = torch.arange(heads, device=rows.device)[:, None]
            self._shared[name] = getattr(self, which)[:, None] * heads + offsets
        index = self._shared[name]
        return rows.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, -1)

    def unpick(self, blocks: Tensor) -> Tensor:
        """[B, heads, Q, D] -> [tokens, heads, D]"""
        _, heads, size, _ = blocks.shape
        if (name := ("slots", heads)) not in self._shared:
            first = self.slots // size * heads * size + self.slots % size
            self._shared[name] = first[:, None] + size * torch.arange(heads, device=blocks.device)
        index = self._shared[name]
        return blocks.flatten(0, 2).index_select(0, index.flatten()).view(*index.shape, -1)


def lay_out(
    branches: Sequence[Branch], device: torch.device, store: KeyValueStore | None = None
) -> TreeLayout:
    """Plan one pass. Neighbouring branches should be close relatives, as in depth-first order."""
    positions = np.concatenate([np.arange(start, len(nodes)) for _, nodes, start in branches])
    owners = np.repeat(
        np.arange(len(branches)), [len(nodes) - start for _, nodes, start in branches]
    )
    spans = _spans(branches, _SLACK[device.type])
    blocks = [_block(branches, owners[at:stop], positions[at:stop]) for at, stop in spans]
    starts, stops = np.array(spans).T
    size = int((stops - starts).max())
    queries = starts[:, None] + np.arange(size)
    width = -(-max(len(block[0]) for block in blocks) // _KEY_ALIGNMENT) * _KEY_ALIGNMENT
    keys, key_depths = np.zeros((2, len(blocks), width), dtype=np.int64)
    visible = np.zeros((len(blocks), size, width), dtype=bool)
    for index, (nodes, depths, sees) in enumerate(blocks):
        keys[index, : len(nodes)] = nodes
        key_depths[index, : len(nodes)] = depths
        visible[index, : len(sees), : len(nodes)] = sees
        visible[index, len(sees) :, : len(nodes)] = sees[-1]
    slots = np.flatnonzero(queries < stops[:, None])
    queries = np.minimum(queries, stops[:, None] - 1)
    return TreeLayout(
        positions=torch.from_numpy(positions).to(device),
        queries=torch.from_numpy(queries).to(device),
        slots=torch.from_numpy(slots).to(device),
        keys=torch.from_numpy(keys).to(device),
        key_depths=torch.from_numpy(key_depths).to(device),
        visible=torch.from_numpy(visible).to(device),
        first_node=int(branches[0].nodes[branches[0].start]),
        store=store,
    )


def _spans(branches: Sequence[Branch], slack: float) -> list[tuple[int, int]]:
    """Each block's tokens. All blocks are padded to the longest, which may at most double them."""
    deepest = max(len(branch.nodes) for branch in branches)
    size = min(max(deepest // 6, 48), 512)
    while True:
        cuts = _cuts(branches, size, slack * deepest)
        longest = int(np.diff(cuts).max())
        if (len(cuts) - 1) * longest <= 2 * cuts[-1]:
            return list(itertools.pairwise(cuts))
        size = longest // 2


def _cuts(branches: Sequence[Branch], size: int, most_keys: float) -> list[int]:
    """Where blocks start, and the last one ends, in tokens.

    Long blocks gather a shared prefix less often, but each query pays for all the keys of its block.
    So a block ends before a branch that would take it past `most_keys`.
    """
    cuts, at, keys, before = [0], 0, 0, branches[0].nodes[:0]
    for _, nodes, start in branches:
        both = min(len(before), start)
        own = len(nodes) - int(np.count_nonzero(before[:both] == nodes[:both]))
        if at > cuts[-1] and keys + own - max(0, len(nodes) - start - size) > most_keys:
            cuts.append(at)
        fresh = at == cuts[-1]
        at += len(nodes) - start
        full = range(cuts[-1] + size, at + 1, size)
        cuts += full
        keys, before = len(nodes) if fresh or full else keys + own, nodes
    return cuts + [at] * (at > cuts[-1])


def _block(
    branches: Sequence[Branch], owners: NDArray[np.int64], positions: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """The ancestors of consecutive queries [K], their depths [K], and who sees which [Q, K]."""
    paths = [branches[owner].nodes for owner in range(owners[0], owners[-1] + 1)]
    paths[-1] = paths[-1][: positions[-1] + 1]
    table = np.full((len(paths), max(map(len, paths))), -1)
    for row, path in zip(table, paths, strict=True):
        row[: len(path)] = path
    ranked = np.sort(table, axis=0)
    distinct = ranked >= 0
    distinct[1:] &= ranked[1:] != ranked[:-1]
    nodes, depths = ranked[distinct], np.nonzero(distinct)[1]
    on_path = table[:, depths] == nodes
    return nodes, depths, on_path[owners - owners[0]] & (depths <= positions[:, None])
