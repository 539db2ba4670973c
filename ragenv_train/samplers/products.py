"""Faster matrix products for a sampler on a CPU, through oneDNN.

A product usually rearranges its matrix first, which takes as long as multiplying 16 rows by it.
"""

import functools

import torch
from torch import Tensor, nn

_MIN_FP32_WEIGHTS = 100_000  # A smaller matrix is not worth oneDNN's cost per call.
_FEW_ROWS = 64


class FastProducts:
    """Within `with`, the model's linear layers use them. Make a new one for new weights.

    Outside it the model is unchanged, so a learner may share it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._products = {
            layer: _Bf16Product(layer) if layer.weight.dtype == torch.bfloat16 else _Product(layer)
            for layer in model.modules()
            if type(layer) is nn.Linear and _suits_onednn(layer.weight)
        }

    def __enter__(self) -> None:
        for layer, product in self._products.items():
            vars(layer)["forward"] = product

    def __exit__(self, *_: object) -> None:
        for layer in self._products:
            del vars(layer)["forward"]


class _Product:
    """Only the second operand is rearranged. So a few rows go second, and the result is transposed."""

    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias = layer.weight, layer.bias
        # torch's usual library is the faster one with AVX2, but on AMD it leaves AVX-512 unused.
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        self._many_rows = _linear if has_avx512 else nn.functional.linear

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.numel() > _FEW_ROWS * rows.shape[-1]:
            return self._many_rows(rows, self._weight, self._bias)
        if rows.ndim > 2:  # transformers' attention and MLP may take views of the result.
            return self(rows.flatten(0, -2)).contiguous().view(*rows.shape[:-1], -1)
        output = _linear(self._weight, rows, None).T
        return output if self._bias is None else output.add_(self._bias)


class _Bf16Product:
    """It keeps a rearranged copy of the matrix, which it makes at its first use."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer

    @functools.cached_property
    def _packed(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._layer.weight, self._layer.bias
        matrix = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
        return matrix, None if bias is None else bias.detach().bfloat16()

    def __call__(self, rows: Tensor) -> Tensor:
        return _linear(rows.bfloat16(), *self._packed)


def _linear(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, matrix, bias, "none", [], "")
    return output


def _suits_onednn(weight: Tensor) -> bool:
    if not (weight.is_cpu and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return x86 and weight.numel() >= _MIN_FP32_WEIGHTS
