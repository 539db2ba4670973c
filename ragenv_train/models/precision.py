"""Which weights are multiplied in the compute type, and making sure that experts are among them."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)  # The second is GPT-2's, and holds its matrix transposed.


def matrices(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The owner and the name of each weight that autocast rounds before it is used."""
    for module in model.modules():
        if isinstance(module, LINEAR):
            yield module, "weight"
        elif _holds_experts(module):
            weights = module.named_parameters(recurse=False)
            yield from [(module, name) for name, weight in weights if weight.ndim == 3]


def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices of one type, whose fp32 sums are not rounded to that type."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def autocast_experts(model: nn.Module) -> None:
    """torch's autocast leaves out the grouped product, so experts would otherwise run in fp32."""
    if any(map(_holds_experts, model.modules())):
        _autocast_grouped_products()


@functools.cache
def _autocast_grouped_products() -> None:
    for device in ("cpu", "cuda"):
        torch.library.register_autocast("aten::_grouped_mm", device, torch.bfloat16)


def _holds_experts(module: nn.Module) -> bool:
    """Whether it stacks the matrices of a mixture of experts. transformers marks such a module."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")
