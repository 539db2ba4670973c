"""Writes a model in Hugging Face's format, while holding only one file's worth of its weights."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from ragenv.files.text import write_text
from ragenv_train.models.families import auto_class
from ragenv_train.models.weights import Weights, by_layer

FILE_BYTES = 4 << 30
"""A file is closed at the end of the layer that takes it past this size."""

_SINGLE_FILE = "model.safetensors"


def write_model(folder: Path, model: PreTrainedModel, weights: Weights) -> None:
    """Write a model that has the config of `model`, and these `weights`."""
    with torch.device("meta"):
        plain = auto_class(model.config).from_config(
            copy.deepcopy(model.config), attn_implementation="eager", dtype=torch.float32
        )
    plain.generation_config = model.generation_config
    tied = model.all_tied_weights_keys
    untied = ((name, weight) for name, weight in weights if name not in tied)

    files: list[Path] = []
    for part in _parts(untied):
        plain.save_pretrained(folder, state_dict=part, max_shard_size=2**62)
        part.clear()
        files.append((folder / _SINGLE_FILE).rename(folder / f"part-{len(files)}"))
    if len(files) == 1:
        files[0].rename(folder / _SINGLE_FILE)
    else:
        _write_index(folder, files)


def _parts(weights: Weights) -> Iterator[dict[str, Tensor]]:
    """No layer is split between two parts, since transformers may save several weights as one."""
    part: dict[str, Tensor] = {}
    for layer in by_layer(weights):
        if sum(weight.nbytes for weight in part.values()) > FILE_BYTES:
            yield part
            part = {}
        part.update((name, weight.cpu()) for name, weight in layer)
    yield part


def _write_index(folder: Path, files: list[Path]) -> None:
    """Give the files their usual names, and list which of them holds each tensor."""
    metadata = {"total_size": sum(file.stat().st_size for file in files)}
    weight_map: dict[str, str] = {}
    for number, file in enumerate(files, start=1):
        name = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        with safe_open(file.rename(folder / name), "pt") as stored:
            weight_map |= dict.fromkeys(stored.keys(), name)
    text = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
    write_text(folder / f"{_SINGLE_FILE}.index.json", text + "\n")
