"""Low-rank adapters, through peft. Base weights are only ever read."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ragenv.errors import UsageError, first_line, require
from ragenv_train.config.models import LoraSettings

Weights = Iterator[tuple[str, Tensor]]


def add_adapter(model: nn.Module, settings: LoraSettings, seed: int) -> Any:
    """Changes `model` in place, and returns peft's handle on it."""
    peft = require("peft", "train")
    targets = settings.target_modules
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or settings.rank,
        target_modules=targets if isinstance(targets, str) else list(targets),
        task_type="CAUSAL_LM" if hasattr(model, "generate") else None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            handle = peft.get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"lora.target_modules: {first_line(error)}") from error
    adapted: list[Any] = [
        layer.base_layer for layer in model.modules() if hasattr(layer, "base_layer")
    ]
    ends = (handle.get_input_embeddings(), handle.get_output_embeddings())
    if any(hasattr(end, "base_layer") for end in ends) or any(a.weight.ndim != 2 for a in adapted):
        raise UsageError("lora.target_modules may name only the linear layers inside the blocks.")
    model.eval()
    return handle


def whole(tensor: Tensor) -> Tensor:
    """Of a sharded tensor, all shards. Every rank must then ask at once."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def plain_weights(model: nn.Module) -> Weights:
    """The weights under their Hugging Face names, one at a time, with any adapter added in."""
    for name, weight in model.state_dict().items():
        if ".lora_" in name:
            continue
        owner, adapted, kind = name.partition(".base_layer.")
        weight = whole(weight)
        if kind == "weight":
            layer: Any = model.get_submodule(owner)
            down, up = (
                whole(part["default"].weight.detach()) for part in (layer.lora_A, layer.lora_B)
            )
            delta = up @ down * layer.scaling["default"]
            weight = weight + (delta.T if layer.fan_in_fan_out else delta)
        yield f"{owner}.{kind}" if adapted else name, weight
