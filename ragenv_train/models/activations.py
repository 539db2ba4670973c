"""A Llama layer's norm and gate, which keep a quarter fewer activations for the backward pass.

Autograd keeps the result of each small step. These keep their inputs, and repeat the cheap steps.
"""

from typing import Any

import torch
from torch import Tensor, nn


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    function: Any = _RmsNorm
    if hidden.is_cuda:  # There torch has one kernel for each direction, which keeps as little.
        return torch.rms_norm(hidden, weight.shape, weight, epsilon)
    if not torch.is_grad_enabled():
        return (hidden * _inverse_rms(hidden, epsilon)).mul_(weight)
    normed: Tensor = function.apply(hidden, weight, epsilon)
    return normed


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Without a gradient, it overwrites `gate`."""
    function: Any = _SwiGlu
    if not torch.is_grad_enabled():
        return nn.functional.silu(gate, inplace=True).mul_(up)
    gated: Tensor = function.apply(gate, up)
    return gated


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(hidden, epsilon)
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
