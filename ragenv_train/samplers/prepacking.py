"""Keeps a CPU sampler's matrices in oneDNN's own layout.

A product otherwise rearranges its matrix each time, which takes as long as multiplying 16 rows by it.
"""

import functools

import torch
from torch import Tensor, nn

_MIN_FP32_WEIGHTS = 100_000  # A smaller matrix is not worth oneDNN's cost per call.


class Prepacked:
    """Within `with`, the model multiplies by copies of its matrices, each made at its first use.

    Outside it the model is unchanged, so a learner may share it. Make a new one for new weights.
    """

    def __init__(self, *modules: nn.Module) -> None:
        self._products = {
            layer: _Product(layer)
            for module in modules
            for layer in module.modules()
            if type(layer) is nn.Linear and _is_worth_packing(layer.weight)
        }

    def __enter__(self) -> None:
        for layer, product in self._products.items():
            vars(layer)["forward"] = product

    def __exit__(self, *_: object) -> None:
        for layer in self._products:
            del vars(layer)["forward"]


class _Product:
    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer

    @functools.cached_property
    def _packed(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._layer.weight, self._layer.bias
        matrix = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
        return matrix, None if bias is None else bias.detach().to(weight.dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        matrix, bias = self._packed
        rows = rows.to(matrix.dtype)
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            rows, matrix, bias, "none", [], ""
        )
        return output


def _is_worth_packing(weight: Tensor) -> bool:
    if not (weight.is_cpu and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return x86 and weight.numel() >= _MIN_FP32_WEIGHTS
