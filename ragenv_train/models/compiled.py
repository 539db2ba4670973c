"""The learner's layer for Llama, Qwen2 and Qwen3, as two functions that `torch.compile` fuses.

One comes before attention and one after it, so neither depends on the shape of the tree. They take
weights and not modules. So one compiled version serves every layer, and FSDP's hooks stay outside it.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ragenv_train.models import llama
from ragenv_train.models.attention import WholeTree
from ragenv_train.models.fallback import Unsuitable, gist

logger = logging.getLogger(__name__)

_MOST_VERSIONS = 64  # Of a function: with a gradient or none, frozen or not, for each model.


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, Tensor, float] | None
    """LoRA's two matrices and its scale."""


def add_compiled_layers(model: Any) -> None:
    """The layers of `model` will be compiled in each pass that asks for it. See `WholeTree`."""
    for layer in model.layers:
        layer.forward = functools.partial(_forward, layer, layer.forward)


def _forward(layer: Any, plain: Callable[..., Tensor], hidden: Tensor, **given: Any) -> Tensor:
    tree = given.get("tree_layout")
    if not (isinstance(tree, WholeTree) and tree.fast.compiled):
        return plain(hidden, **given)
    attention, mlp = layer.self_attn, layer.mlp
    epsilon = attention.config.rms_norm_eps
    heads = _before_attention(
        (hidden, *given["position_embeddings"]),
        layer.input_layernorm.weight,
        _weights(attention.q_proj, attention.k_proj, attention.v_proj),
        llama.head_norms(attention),
        epsilon,
    )
    key_heads = attention.config.num_key_value_heads
    attended = tree.attend(attention, heads.squeeze(0), key_heads, llama.scoring_of(attention))
    output: Tensor = _after_attention(
        (hidden, attended[None]),
        layer.post_attention_layernorm.weight,
        _weights(attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj),
        epsilon,
    )
    return output


def _weights(*layers: Any) -> list[_Linear]:
    """The reference model's adapters have the scale 0, and are left out."""
    weights = []
    for layer in layers:
        adapter = None
        if hasattr(layer, "lora_A") and (scale := layer.scaling["default"]):
            adapter = (layer.lora_A["default"].weight, layer.lora_B["default"].weight, scale)
        weights.append(_Linear(layer.weight, layer.bias, adapter))
    return weights


class _Compiled:
    """A function that is compiled for any number of tokens, at its first call with new kinds of input.

    Its first argument has the tensors [1, tokens, ...].
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Callable[..., Any] | None = None
        self.has_failed = False
        """Once compiling has failed, the function runs as it is written."""

    def __call__(self, per_token: tuple[Tensor, ...], *others: Any) -> Any:
        if self.has_failed:
            return self._function(per_token, *others)
        if self._compiled is None:
            self._compiled = torch.compile(self._function, fullgraph=True, dynamic=False)
        for tensor in per_token:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_VERSIONS):
                return self._compiled(per_token, *others)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.has_failed = True
            logger.warning(
                "Compiling the learner's layers failed, so they are slower: %s", gist(error)
            )
            return self._function(per_token, *others)


@_Compiled
def _before_attention(
    per_token: tuple[Tensor, ...],
    norm: Tensor,
    projections: list[_Linear],
    head_norms: tuple[Tensor | None, Tensor | None],
    epsilon: float,
) -> Tensor:
    """The queries, keys and values side by side: [1, tokens, query heads + 2 * key heads, D]."""
    hidden, cos, sin = per_token
    parts = _project(_normalize(hidden, norm, epsilon), projections)
    queries, keys, values = (part.unflatten(-1, (-1, cos.shape[-1])) for part in parts)

    def rotate(heads: Tensor, head_norm: Tensor | None) -> Tensor:
        if head_norm is not None:
            heads = _normalize(heads.float(), head_norm, epsilon)
        first, second = heads.chunk(2, dim=-1)
        turned = heads * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
        return turned.to(values.dtype)

    return torch.cat([rotate(queries, head_norms[0]), rotate(keys, head_norms[1]), values], dim=2)


@_Compiled
def _after_attention(
    per_token: tuple[Tensor, ...], norm: Tensor, projections: list[_Linear], epsilon: float
) -> Tensor:
    hidden, attended = per_token
    out, gate, up, down = projections
    hidden = hidden + _project(attended.flatten(2), [out])[0]
    gates, ups = _project(_normalize(hidden, norm, epsilon), [gate, up])
    return hidden + _project(nn.functional.silu(gates) * ups, [down])[0]


def _normalize(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _project(rows: Tensor, layers: list[_Linear]) -> list[Tensor]:
    """Each layer's output, from a single product. Autocast gives that its precision."""
    biases = [layer.bias for layer in layers if layer.bias is not None]
    weight = torch.cat([layer.weight for layer in layers])
    joined = nn.functional.linear(rows, weight, torch.cat(biases) if biases else None)
    outputs = list(joined.split([len(layer.weight) for layer in layers], dim=-1))
    for number, layer in enumerate(layers):
        if layer.adapter:
            down, up, scale = layer.adapter
            change = nn.functional.linear(nn.functional.linear(rows, down), up)
            outputs[number] = outputs[number] + change * scale
    return outputs


def require_compiler() -> None:
    if _before_attention.has_failed or _after_attention.has_failed:
        raise Unsuitable("they could not be compiled")
