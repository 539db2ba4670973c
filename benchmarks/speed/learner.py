"""Forward and backward on one packed pass, as a share of the machine's matrix-product rate."""

import argparse
import time
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from torch import nn

from benchmarks.speed.models import run_settings
from benchmarks.speed.work import Done
from ragenv_train import kernels
from ragenv_train.learner import fast_paths
from ragenv_train.learner.networks import load_policy
from ragenv_train.models.layout import Branch

_PROMPT, _REPLY = 256, 112
_REPLIES = {"cpu": 16, "cuda": 128}
_SQUARE = {"cpu": 2048, "cuda": 8192}


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    settings = run_settings(args)
    device = settings.model.device
    backbone = load_policy(settings.model, settings.seed).backbone
    if kernels.run_on(device):
        fast_paths.switch_on(
            backbone, "model", torch.device(device), settings.update.tokens_per_pass
        )
    backbone.to(device)
    rate, branches = _product_rate(device, backbone.dtype), _group(_REPLIES[device])
    config = backbone.model.config
    depths = np.concatenate([np.arange(each.start, len(each.ids)) + 1 for each in branches])
    weights = sum(each.weight.numel() for each in backbone.modules() if isinstance(each, nn.Linear))
    # Only what the mathematics needs counts: no masked attention, and nothing that is computed again.
    work = (
        6 * weights * len(depths)
        + 12 * config.num_hidden_layers * config.hidden_size * depths.sum()
    )
    seconds = []
    while True:
        start = time.perf_counter()
        backbone(branches).sum().backward()
        _wait()
        seconds.append(time.perf_counter() - start)
        backbone.zero_grad()
        reached = work / median(seconds[1:] or seconds)
        share = f"{reached / 1e9:.0f} of {rate / 1e9:.0f} GFLOP/s, or {reached / rate:.1%}"
        yield Done(remark=f"{len(depths)} tokens; {share}")


def _group(replies: int) -> list[Branch]:
    rng, branches = np.random.default_rng(0), []
    prompt = rng.integers(100, 600, _PROMPT)
    for number in range(replies):
        ids = np.concatenate([prompt, rng.integers(100, 600, _REPLY)])
        nodes = np.arange(len(ids)) + number * _REPLY * (np.arange(len(ids)) >= _PROMPT)
        branches.append(Branch(ids, nodes, _PROMPT if number else 0))
    return branches


def _product_rate(device: str, dtype: torch.dtype) -> float:
    size, seconds = _SQUARE[device], []
    square = torch.randn(size, size, device=device, dtype=dtype)
    for _ in range(21):
        start = time.perf_counter()
        square @ square
        _wait()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / median(seconds)


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
