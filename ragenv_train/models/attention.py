"""Attention over a prefix tree, plugged into stock transformers models.

The tokens of a forward pass form one row in which every shared prefix appears once. Queries are cut
into blocks, and each block reads only the keys of its own ancestors, so the cost grows with
tokens x depth and not with the square of the row. The learner and the sampler both use it: the
sampler adds a `KeyValueStore`, which holds the ancestors that earlier passes computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

TREE_ATTENTION = "ragenv_tree"

_BRANCHES_PER_BLOCK = 16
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
    keys: Tensor  # [B * K] node numbers
    key_depths: Tensor  # [B, K]
    visible: Tensor  # [B, Q, K]
    first_node: int
    store: KeyValueStore | None
    windowed: bool = False
    """Whether any layer has asked for a sliding window."""
    _biases: dict[object, Tensor] = field(default_factory=dict)

    def bias(self, heads_per_key: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """`visible` as an additive mask [B, 1, Q * heads_per_key, K], built once for all layers."""
        if (name := (heads_per_key, window, dtype)) not in self._biases:
            visible = self.visible
            if window:
                self.windowed = True
                blocks, size, _ = visible.shape
                depths = nn.functional.pad(self.positions, (0, blocks * size - len(self.positions)))
                visible = visible & (
                    depths.view(blocks, size, 1) - window < self.key_depths[:, None]
                )
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -np.inf)
            self._biases[name] = bias.repeat_interleave(heads_per_key, dim=1)[:, None]
        return self._biases[name]


def lay_out(
    branches: Sequence[Branch], device: torch.device, store: KeyValueStore | None = None
) -> TreeLayout:
    """Plan one pass. Neighbouring branches should be close relatives, as in depth-first order."""
    positions = np.concatenate([np.arange(start, len(nodes)) for _, nodes, start in branches])
    owners = np.repeat(
        np.arange(len(branches)), [len(nodes) - start for _, nodes, start in branches]
    )
    # Long blocks gather a deep prefix less often; short ones see fewer unrelated branches.
    size = int(np.clip(positions.max() // 4, 48, 512))
    size = min(size, len(positions), _BRANCHES_PER_BLOCK * len(positions) // len(branches))
    blocks = [
        _block(branches, owners[at : at + size], positions[at : at + size])
        for at in range(0, len(positions), size)
    ]
    width = -(-max(len(block[0]) for block in blocks) // _KEY_ALIGNMENT) * _KEY_ALIGNMENT
    keys, key_depths = np.zeros((2, len(blocks), width), dtype=np.int64)
    visible = np.zeros((len(blocks), size, width), dtype=bool)
    for index, (nodes, depths, sees) in enumerate(blocks):
        keys[index, : len(nodes)] = nodes
        key_depths[index, : len(nodes)] = depths
        visible[index, : len(sees), : len(nodes)] = sees
    visible[-1, len(blocks[-1][2]) :, 0] = True  # Padding queries must see something.
    return TreeLayout(
        positions=torch.from_numpy(positions).to(device),
        keys=torch.from_numpy(keys.ravel()).to(device),
        key_depths=torch.from_numpy(key_depths).to(device),
        visible=torch.from_numpy(visible).to(device),
        first_node=int(branches[0].nodes[branches[0].start]),
        store=store,
    )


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


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: TreeLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Map query [1, heads, tokens, D] and key, value [1, key heads, tokens, D] to the output."""
    blocks, size, width = tree_layout.visible.shape
    heads, tokens, key_heads = query.shape[1], query.shape[2], key.shape[1]
    dtype = value.dtype  # Under autocast, rotary embeddings leave queries and keys in fp32.

    def gather(name: str, states: Tensor) -> Tensor:
        rows = states[0].transpose(0, 1).to(dtype)
        if tree_layout.store is not None:
            rows = tree_layout.store.write((module, name), tree_layout.first_node, rows)
        picked = rows.index_select(0, tree_layout.keys)
        return picked.view(blocks, width, key_heads, -1).transpose(1, 2)

    # Heads that share a key head become extra queries, so keys are never repeated.
    queries = query[0].transpose(0, 1).to(dtype)
    queries = nn.functional.pad(queries, (0, 0, 0, 0, 0, blocks * size - tokens))
    queries = queries.reshape(blocks, size, key_heads, heads // key_heads, -1).transpose(1, 2)
    output = nn.functional.scaled_dot_product_attention(
        queries.flatten(2, 3),
        gather("key", key),
        gather("value", value),
        attn_mask=tree_layout.bias(heads // key_heads, sliding_window, dtype),
        scale=scaling,
    )
    output = output.unflatten(2, (size, -1)).transpose(1, 2)
    return output.reshape(1, blocks * size, heads, -1)[:, :tokens], None


AttentionInterface.register(TREE_ATTENTION, _attend)
