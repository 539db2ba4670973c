"""The model and the precision that both sides of a race use."""

import argparse
import atexit
import functools
import shutil
import tempfile

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.speed.work import Skipped
from ragenv.config.loader import Layer, merge
from ragenv_train.config.resolve import resolve
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.tiny import tiny_tokenizer
from ragenv_train.plan import hardware
from ragenv_train.plan.automatic import fill_in
from ragenv_train.plan.card import fit_to_card
from ragenv_train.plan.memory import load_configs
from ragenv_train.self_test.speed import QWEN_SHAPE

PLAIN_SAMPLING = {
    "do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0
}  # fmt: skip
"""For `generate`, which would otherwise do the extra work that a model's own defaults ask for."""


def run_settings(args: argparse.Namespace, changes: Layer | None = None) -> RunSettings:
    """RAGEN's Sokoban recipe with `changes`. The peers get ragenv's allocator settings too."""
    hardware.tune_process()
    name = _qwen_shape() if args.model == "qwen-shape" else args.model
    given = {
        "env": "sokoban",
        "recipe": "starpo_s",
        "profile": "gpu",
        "model": {"name": name, "dtype": args.dtype},
        "sampler": {"engine": "torch"},
    }
    settings = fill_in(resolve(None, merge([given, changes or {}]), hardware.has_gpu))
    load_configs(settings)
    return fit_to_card(settings)


def require_gpu() -> None:
    if not hardware.has_gpu():
        raise Skipped("there is no GPU")


@functools.cache
def _qwen_shape() -> str:
    folder = tempfile.mkdtemp(prefix="ragenv-model-")
    atexit.register(shutil.rmtree, folder)
    config = Qwen2Config.from_dict(QWEN_SHAPE)
    torch.manual_seed(0)
    with torch.device("cuda" if hardware.has_gpu() else "cpu"):
        Qwen2ForCausalLM(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
