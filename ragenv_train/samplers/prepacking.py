"""Keeps a CPU sampler's bf16 matrices in oneDNN's own layout.

oneDNN otherwise rearranges a matrix at every product, which takes as long as multiplying 16 rows by it.
"""

import functools

import torch
from torch import Tensor, nn


def prepack(model: nn.Module) -> None:
    """Call it again whenever the weights have changed. Where it cannot help, it does nothing."""
    ops = torch.ops.mkldnn
    if not (hasattr(ops, "_reorder_linear_weight") and ops._is_mkldnn_bf16_supported()):
        return
    for layer in model.modules():
        if (
            type(layer) is nn.Linear
            and layer.weight.is_cpu
            and layer.weight.dtype == torch.bfloat16
        ):
            bias = None if layer.bias is None else layer.bias.bfloat16()
            matrix = ops._reorder_linear_weight(layer.weight, 16)
            layer.forward = functools.partial(_product, matrix, bias)  # type: ignore[method-assign]


def _product(matrix: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(
        rows.bfloat16(), matrix, bias, "none", [], ""
    )
    return output
