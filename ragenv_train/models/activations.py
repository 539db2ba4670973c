"""A Llama layer's norms and MLP, keeping a quarter fewer activations for the backward pass.

Autograd keeps the result of each small step. These keep their inputs, and repeat the cheap steps.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def keep_fewer_activations(model: Any) -> None:
    """`model` must pass `llama.is_llama_like`. Its weights and their names stay as they are."""
    for layer in model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward = functools.partial(_norm, norm)
        if model.config.hidden_act == "silu":
            layer.mlp.forward = functools.partial(_mlp, layer.mlp)


def _norm(norm: Any, hidden: Tensor) -> Any:
    function: Any = _RmsNorm
    return function.apply(hidden, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, hidden: Tensor) -> Any:
    function: Any = _SwiGlu
    return mlp.down_proj(function.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale = (length.square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        """A row's length has no effect, so its gradient loses the part that points along the row."""
        hidden, weight, scale = ctx.saved_tensors
        normed = hidden * scale
        products = gradients[0] * normed
        along_row = (products @ weight)[..., None] / len(weight)
        hidden_grad = (gradients[0] * weight).addcmul_(normed, along_row, value=-1).mul_(scale)
        return hidden_grad, products.flatten(0, -2).sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = torch.ops.aten.silu_backward(gradients[0] * up, gate)
        return gate_grad, nn.functional.silu(gate).mul_(gradients[0])
