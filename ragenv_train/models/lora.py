"""Low-rank adapters, through peft. Base weights are only ever read."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ragenv.errors import UsageError, first_line, require
from ragenv_train.config.models import LoraSettings
from ragenv_train.models.precision import LINEAR


def add_adapter(
    model: nn.Module, settings: LoraSettings, seed: int, tower: Collection[str] = ()
) -> Any:
    """Add an adapter to `model` in place, and return the `PeftModel` that wraps it.

    `tower` names the modules of a vision tower, which get none.
    """
    peft = require("peft", "train")
    targets = settings.target_modules
    if targets == "all-linear":  # To peft, that also means the stacked matrices of experts.
        targets = _linear_layers(model)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or settings.rank,
        target_modules=targets if isinstance(targets, str) else list(targets),
        exclude_modules=rf"(.*\.)?({'|'.join(tower)})\..*" if tower else None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        task_type="CAUSAL_LM" if hasattr(model, "generate") else None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            handle = peft.get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"lora.target_modules: {first_line(error)}") from error
    embeddings = (handle.get_input_embeddings(), handle.get_output_embeddings())
    adapted: list[Any] = [layer for layer in model.modules() if hasattr(layer, "base_layer")]
    if any(layer in embeddings or not isinstance(layer.base_layer, LINEAR) for layer in adapted):
        raise UsageError(
            "lora.target_modules may name only the linear layers inside the blocks, and neither "
            "embeddings nor the experts of a mixture."
        )
    model.eval()
    return handle


def _linear_layers(model: Any) -> tuple[str, ...]:
    output_layer = model.get_output_embeddings()
    return tuple(
        name
        for name, layer in model.named_modules()
        if isinstance(layer, LINEAR) and layer is not output_layer
    )
