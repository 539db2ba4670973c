"""Reads a model's weights as ordinary tensors, also when they are sharded or have an adapter."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Weights = Iterator[tuple[str, Tensor]]

_LAYER = re.compile(r"^.*?\.\d+\.")  # `model.layers.3.` in `model.layers.3.mlp.gate.weight`.


def unsharded(tensor: Tensor) -> Tensor:
    """The whole tensor. If it is sharded, every rank must call this at the same time."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def plain_weights(model: nn.Module) -> Weights:
    """The weights under their Hugging Face names, one at a time, with any adapter added in."""
    for name, stored in model.state_dict().items():
        if ".lora_" in name:
            continue
        weight = unsharded(stored)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            weight = weight + _adapter_delta(layer)
        yield name.replace(".base_layer.", "."), weight


def by_layer(weights: Weights) -> Iterator[Weights]:
    """In runs that have one layer each, or the weights before or after the layers."""
    for _, layer in itertools.groupby(weights, key=lambda named: _LAYER.findall(named[0])):
        yield layer


def _adapter_delta(layer: Any) -> Tensor:
    down = unsharded(layer.lora_A["default"].weight.detach())
    up = unsharded(layer.lora_B["default"].weight.detach())
    delta: Tensor = up @ down * layer.scaling["default"]
    return delta.T if layer.fan_in_fan_out else delta
