"""Writes weights as a plain Hugging Face folder."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ragenv_train.models.lora import Weights


def write_model(folder: Path, config: Any, weights: Weights, generation: Any = None) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
    model.load_state_dict({name: weight.cpu() for name, weight in weights}, assign=True)
    model.tie_weights()
    if generation is not None:
        model.generation_config = generation
    model.save_pretrained(folder)
