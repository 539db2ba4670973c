"""Attention over a prefix tree, plugged into stock transformers models."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ragenv_train.models.layout import TreeLayout

TREE_ATTENTION = "ragenv_tree"

# On a CPU, two plain products beat torch's fused bf16 kernel. They hold all scores in memory and round
# them to bf16, which would ruin a layer with large scores.
_MAX_UNFUSED_KEYS = 1280
_MAX_UNFUSED_SCORE = 32
_HAS_SMALL_SCORES = "ragenv_has_small_scores"  # An attribute of each attention layer.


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
    """Query [1, heads, tokens, D] and key, value [1, key heads, tokens, D] -> [1, tokens, heads, D].

    Heads that share a key head become extra queries, so keys are never repeated. With 4 heads, 2 key
    heads and blocks of 3, queries [B, 4, 3, D] are viewed as [B, 2, 6, D]: key head 0 gets the three
    queries of head 0 and then those of head 1, and the mask is repeated twice to match.
    """
    dtype = value.dtype  # Under autocast, rotary embeddings leave queries and keys in fp32.

    def with_ancestors(name: str, states: Tensor) -> Tensor:
        rows = states[0].transpose(0, 1).to(dtype)
        if tree_layout.store is not None:
            rows = tree_layout.store.write((module, name), tree_layout.first_node, rows)
        return tree_layout.to_blocks("keys", rows)

    queries = tree_layout.to_blocks("queries", query[0].transpose(0, 1).to(dtype))
    keys = with_ancestors("key", key)  # [B, key heads, K, D]
    values = with_ancestors("value", value)
    blocks, heads, size, head_dim = queries.shape
    key_heads, width = keys.shape[1:3]
    queries = queries.view(blocks, key_heads, -1, head_dim)
    scaling = scaling or head_dim**-0.5
    attributes = vars(module)
    # A layer's first fp32 pass is the probe that `Policy` runs when the model is loaded.
    if dtype == torch.float32 and _HAS_SMALL_SCORES not in attributes:
        largest = (queries @ keys.mT).abs().max() * scaling
        attributes[_HAS_SMALL_SCORES] = bool(largest < _MAX_UNFUSED_SCORE)
    unfused_is_faster = query.is_cpu and dtype == torch.bfloat16 and width <= _MAX_UNFUSED_KEYS
    if unfused_is_faster and attributes.get(_HAS_SMALL_SCORES):
        scores = (queries * scaling) @ keys.mT
        with torch.no_grad():  # Adding a constant changes no gradient.
            scores.view(blocks, heads, size, width).add_(tree_layout.bias(sliding_window, dtype))
        output = scores.softmax(-1) @ values
    else:
        bias = tree_layout.bias(sliding_window, dtype, repeats=heads // key_heads)
        output = nn.functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=bias, scale=scaling
        )
    return tree_layout.from_blocks(output.reshape(blocks, heads, size, -1))[None], None


AttentionInterface.register(TREE_ATTENTION, _attend)
