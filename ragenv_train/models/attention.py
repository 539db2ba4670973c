"""Attention over a prefix tree, plugged into stock transformers models."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ragenv_train.models.layout import TreeLayout

TREE_ATTENTION = "ragenv_tree"

# On a CPU, two plain products beat torch's fused bf16 kernel. They hold all scores in memory and round
# them to bf16, which would ruin a layer with large scores.
_MOST_PLAIN_KEYS = 1280
_LARGEST_PLAIN_SCORE = 32
_MARK = "ragenv_has_small_scores"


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
    heads, key_heads = query.shape[1], key.shape[1]
    dtype = value.dtype  # Under autocast, rotary embeddings leave queries and keys in fp32.

    def gather(name: str, states: Tensor) -> Tensor:
        rows = states[0].transpose(0, 1).to(dtype)
        if tree_layout.store is not None:
            rows = tree_layout.store.write((module, name), tree_layout.first_node, rows)
        return tree_layout.pick("keys", rows)

    # Heads that share a key head become extra queries, so keys are never repeated.
    queries = tree_layout.pick("queries", query[0].transpose(0, 1).to(dtype))
    shape, keys, values = queries.shape, gather("key", key), gather("value", value)
    queries = queries.view(len(queries), key_heads, -1, shape[-1])
    scaling, marks = scaling or shape[-1] ** -0.5, vars(module)
    if (
        dtype == torch.float32 and _MARK not in marks
    ):  # This is the probe, when the model is loaded.
        marks[_MARK] = bool((queries @ keys.mT).abs().max() * scaling < _LARGEST_PLAIN_SCORE)
    plain = query.is_cpu and dtype == torch.bfloat16 and keys.shape[2] <= _MOST_PLAIN_KEYS
    if plain and marks.get(_MARK):
        scores = (queries * scaling) @ keys.mT
        with torch.no_grad():  # Adding a constant changes no gradient.
            scores.view(*shape[:3], -1).add_(tree_layout.bias(sliding_window, dtype))
        output = scores.softmax(-1) @ values
    else:
        bias = tree_layout.repeated_bias(heads // key_heads, sliding_window, dtype)
        output = nn.functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=bias, scale=scaling
        )
    return tree_layout.unpick(output.reshape(*shape[:3], -1))[None], None


AttentionInterface.register(TREE_ATTENTION, _attend)
