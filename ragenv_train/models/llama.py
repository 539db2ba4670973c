"""The sampler's forward pass for Llama, Qwen2 and Qwen3, in fewer operations than transformers'.

A decoding step has so few tokens that its time goes into calling operations as much as into running
them. The model's own modules still hold the weights.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ragenv_train.models.attention import Scoring, attend_by_blocks
from ragenv_train.models.layout import TreeLayout

_CLASSES = {"LlamaModel", "Qwen2Model", "Qwen3Model"}


def is_llama_like(model: nn.Module) -> bool:
    kind = type(model)
    return kind.__name__ in _CLASSES and kind.__module__.startswith("transformers.")


def has_usual_layers(model: Any) -> bool:
    """Whether it is Llama-like and has SwiGLU, as the fused and the compiled layers require."""
    return is_llama_like(model) and model.config.hidden_act == "silu"


def scoring_of(attention: Any) -> Scoring:
    return Scoring(attention.scaling, getattr(attention, "sliding_window", None))


def head_norms(attention: Any) -> tuple[Tensor | None, Tensor | None]:
    """The weights with which Qwen3 normalises each query and each key."""
    if hasattr(attention, "q_norm"):
        return attention.q_norm.weight, attention.k_norm.weight
    return None, None


def hidden_states(model: Any, ids: Tensor, layout: TreeLayout) -> Tensor:
    """Ids [tokens] -> [tokens, H]. It works in place, and so gives no gradient."""
    hidden: Tensor = model.embed_tokens(ids)
    cos, sin = (each[0, :, None] for each in model.rotary_emb(hidden, layout.positions[None]))
    sin[..., : sin.shape[-1] // 2].neg_()
    for layer in model.layers:
        normed = _normalize(layer.input_layernorm, hidden)
        hidden += _attention(layer.self_attn, normed, cos, sin, layout)
        normed = _normalize(layer.post_attention_layernorm, hidden)
        mlp = layer.mlp
        hidden += mlp.down_proj(mlp.act_fn(mlp.gate_proj(normed)).mul_(mlp.up_proj(normed)))
    return _normalize(model.norm, hidden)


def _attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, layout: TreeLayout) -> Tensor:
    """The heads of queries, keys and values lie side by side, so that one rotation serves two."""
    projections = (layer.q_proj, layer.k_proj, layer.v_proj)
    heads = torch.cat([projection(hidden) for projection in projections], dim=1)
    heads = heads.view(len(hidden), -1, layer.head_dim)
    first_key = layer.config.num_attention_heads
    first_value = first_key + layer.config.num_key_value_heads
    queries, keys, values = heads.tensor_split([first_key, first_value], dim=1)
    if hasattr(layer, "q_norm"):  # Qwen3.
        queries.copy_(_normalize(layer.q_norm, queries.float()))
        keys.copy_(_normalize(layer.k_norm, keys.float()))

    # Rotary embedding turns the halves (a, b) of a head into (a cos - b sin, b cos + a sin).
    rotated = heads[:, :first_value]
    swapped = rotated.roll(layer.head_dim // 2, dims=-1)
    rotated.copy_(torch.addcmul(rotated * cos, swapped, sin))

    attended = attend_by_blocks(layer, queries, keys, values, layout, scoring_of(layer))
    output: Tensor = layer.o_proj(attended.flatten(1))
    return output


def _normalize(norm: Any, hidden: Tensor) -> Tensor:
    return torch.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)
