"""The layer of `llama.py` for the learner on a GPU, as two functions that `torch.compile` fuses.

One comes before attention and one after it, so neither depends on the shape of the tree. They take
weights and not modules. So one compiled version serves every layer, and FSDP's hooks stay outside it.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ragenv_train.models.fallback import Unsuitable, gist

logger = logging.getLogger(__name__)

_MOST_VERSIONS = 64  # Of a function: with a gradient or none, frozen or not, for each model.


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, Tensor, float] | None
    """LoRA's two matrices and its scale."""


def before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The queries, keys and values side by side: [tokens, query heads + 2 * key heads, D]."""
    attention = layer.self_attn
    heads: Tensor = _before_attention(
        (hidden, cos, sin),
        layer.input_layernorm.weight,
        _weights(attention.q_proj, attention.k_proj, attention.v_proj),
        head_norms(attention),
        attention.config.rms_norm_eps,
    )
    return heads


def after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    attention, mlp = layer.self_attn, layer.mlp
    output: Tensor = _after_attention(
        (hidden, attended),
        layer.post_attention_layernorm.weight,
        _weights(attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj),
        attention.config.rms_norm_eps,
    )
    return output


def head_norms(attention: Any) -> tuple[Tensor | None, Tensor | None]:
    """The weights with which Qwen3 normalises each query and each key."""
    if hasattr(attention, "q_norm"):
        return attention.q_norm.weight, attention.k_norm.weight
    return None, None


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

    Its first argument has the tensors [tokens, ...].
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Callable[..., Any] | None = None
        self.has_failed = False
        """Once compiling has failed, new kinds of input run the function as it is written.

        The versions that were compiled stay in use, as a recomputed layer must repeat its first pass.
        """

    def __call__(self, per_token: tuple[Tensor, ...], *others: Any) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(self._function, fullgraph=True, dynamic=False)
        for tensor in per_token:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if self.has_failed:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._compiled(per_token, *others)
        errors = torch._dynamo.exc
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_VERSIONS):
                return self._compiled(per_token, *others)
        except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
            if not _has_failed():
                logger.warning(
                    "Compiling the learner's layers failed, so they are slower: %s", gist(error)
                )
            self.has_failed = True
            return self._function(per_token, *others)


@_Compiled
def _before_attention(
    per_token: tuple[Tensor, ...],
    norm: Tensor,
    projections: list[_Linear],
    norms_of_heads: tuple[Tensor | None, Tensor | None],
    epsilon: float,
) -> Tensor:
    hidden, cos, sin = per_token
    parts = _project(_normalize(hidden, norm, epsilon), projections)
    queries, keys, values = (part.unflatten(-1, (-1, cos.shape[-1])) for part in parts)

    def rotate(heads: Tensor, head_norm: Tensor | None) -> Tensor:
        if head_norm is not None:
            heads = _normalize(heads.float(), head_norm, epsilon)
        return (heads * cos + heads.roll(cos.shape[-1] // 2, dims=-1) * sin).to(values.dtype)

    return torch.cat(
        [rotate(queries, norms_of_heads[0]), rotate(keys, norms_of_heads[1]), values], dim=1
    )


@_Compiled
def _after_attention(
    per_token: tuple[Tensor, ...], norm: Tensor, projections: list[_Linear], epsilon: float
) -> Tensor:
    hidden, attended = per_token
    out, gate, up, down = projections
    hidden = hidden + _project(attended.flatten(1), [out])[0]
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
    if _has_failed():
        raise Unsuitable("they could not be compiled")


def _has_failed() -> bool:
    return _before_attention.has_failed or _after_attention.has_failed
