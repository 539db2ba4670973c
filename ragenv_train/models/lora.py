"""Low-rank adapters, through peft. Base weights are only ever read."""

from typing import Any

import torch
from torch import nn

from ragenv.errors import UsageError, first_line, require
from ragenv_train.config.models import LoraSettings


def add_adapter(model: nn.Module, settings: LoraSettings, seed: int) -> Any:
    """Add an adapter to `model` in place, and return the `PeftModel` that wraps it."""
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
    embeddings = (handle.get_input_embeddings(), handle.get_output_embeddings())
    adapted: list[Any] = [layer for layer in model.modules() if hasattr(layer, "base_layer")]
    if any(layer in embeddings or layer.base_layer.weight.ndim != 2 for layer in adapted):
        raise UsageError("lora.target_modules may name only the linear layers inside the blocks.")
    model.eval()
    return handle
