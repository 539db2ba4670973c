"""The forward pass of Llama, Qwen2 and Qwen3 over a prefix tree, in fewer operations than transformers'.

In a decoding step, or with a small model, as much time goes into calling operations as into running
them. The model's own modules still hold the weights, and each layer is still called as a module, so
that FSDP and recomputation apply to it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ragenv_train.models import compiled
from ragenv_train.models.activations import rms_norm, swiglu
from ragenv_train.models.attention import Scoring, WholeTree, attend
from ragenv_train.models.layout import TreeLayout

_CLASSES = {"LlamaModel", "Qwen2Model", "Qwen3Model"}


class _Pass(NamedTuple):
    layout: TreeLayout | WholeTree
    cos: Tensor  # [tokens, 1, D]
    sin: Tensor  # [tokens, 1, D] Its first half is negated.
    wanted: Tensor | None = None
    """The tokens for which the layer is to give a result, if not for all."""


def is_llama_like(model: Any) -> bool:
    kind = type(model)
    is_known = kind.__name__ in _CLASSES and kind.__module__.startswith("transformers.")
    return is_known and model.config.hidden_act == "silu"


def scoring_of(attention: Any) -> Scoring:
    return Scoring(attention.scaling, getattr(attention, "sliding_window", None))


def take_over_layers(model: Any) -> None:
    """Prepare the model for `hidden_states`. In transformers' own pass, its layers work as before."""
    for layer in model.layers:
        layer.forward = functools.partial(_forward, layer, layer.forward)


def hidden_states(
    model: Any, hidden: Tensor, layout: TreeLayout | WholeTree, wanted: NDArray[np.int64] | None
) -> Tensor:
    """Embeddings [tokens, H] -> the last layer's states, in the same shape.

    Given the ascending `wanted` tokens, the others may get zeros. The last layer then needs only
    their keys and values.
    """
    cos, sin = (each[0, :, None] for each in model.rotary_emb(hidden, layout.positions[None]))
    sin[..., : sin.shape[-1] // 2].neg_()
    given = _Pass(layout, cos, sin)
    *first_layers, last_layer = model.layers
    for layer in first_layers:
        hidden = layer(hidden, tree_pass=given)
    if wanted is None or 2 * len(wanted) > len(hidden) or _is_compiled(layout):
        return _normalize(model.norm, last_layer(hidden, tree_pass=given))
    rows = torch.from_numpy(wanted).to(hidden.device)
    found = _normalize(model.norm, last_layer(hidden, tree_pass=given._replace(wanted=rows)))
    return found.new_zeros(hidden.shape).index_copy(0, rows, found)


def _is_compiled(layout: TreeLayout | WholeTree) -> bool:
    return isinstance(layout, WholeTree) and layout.fast.compiled


def _forward(
    layer: Any, stock: Callable[..., Tensor], hidden: Tensor, *others: Any, **named: Any
) -> Tensor:
    given: _Pass | None = named.get("tree_pass")
    if given is None:
        return stock(hidden, *others, **named)
    attention, mlp = layer.self_attn, layer.mlp
    if isinstance(given.layout, WholeTree) and given.layout.fast.compiled:
        heads = compiled.before_attention(layer, hidden, given.cos, given.sin)
        key_heads = attention.config.num_key_value_heads
        attended = given.layout.attend(attention, heads, key_heads, scoring_of(attention))
        return compiled.after_attention(layer, hidden, attended)

    attended = _attention(attention, _normalize(layer.input_layernorm, hidden), given)
    if given.wanted is not None:
        hidden = hidden.index_select(0, given.wanted)
    hidden = hidden + attention.o_proj(attended.flatten(1))
    normed = _normalize(layer.post_attention_layernorm, hidden)
    output: Tensor = hidden + mlp.down_proj(swiglu(mlp.gate_proj(normed), mlp.up_proj(normed)))
    return output


def _attention(layer: Any, hidden: Tensor, given: _Pass) -> Tensor:
    """The heads of queries and keys lie side by side, so that one rotation serves both."""
    queries, keys, values = (
        projection(hidden).view(len(hidden), -1, layer.head_dim)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if hasattr(layer, "q_norm"):  # Qwen3.
        queries = _normalize(layer.q_norm, queries.float())
        keys = _normalize(layer.k_norm, keys.float())

    # Rotary embedding turns the halves (a, b) of a head into (a cos - b sin, b cos + a sin).
    both = torch.cat([queries, keys], dim=1)
    both = torch.addcmul(both * given.cos, both.roll(layer.head_dim // 2, dims=-1), given.sin)
    queries, keys = torch.split(both.to(values.dtype), [queries.shape[1], keys.shape[1]], dim=1)
    return attend(layer, queries, keys, values, given.layout, scoring_of(layer), given.wanted)


def _normalize(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)
