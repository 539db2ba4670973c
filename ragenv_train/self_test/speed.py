"""Checks each of the GPU's fast paths against its plain twin, and measures how much faster it is.

The model is a random one of Qwen2.5-0.5B's shape. Under Triton's interpreter it is the tiny model, and
the times mean nothing.
"""

import asyncio
import functools
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from ragenv.errors import RunError
from ragenv.rollout import Request, Sampling
from ragenv.runtime.threads import run_async
from ragenv_train import kernels
from ragenv_train.config.models import ModelSettings
from ragenv_train.learner.fast_paths import why_no_flash
from ragenv_train.learner.logprobs import LOGITS_PER_CHUNK
from ragenv_train.learner.trials import LayerTrial, OutputTrial
from ragenv_train.models.attention import FastPaths
from ragenv_train.models.backbone import Backbone
from ragenv_train.models.policy import Policy
from ragenv_train.models.tiny import tiny_config
from ragenv_train.plan import hardware
from ragenv_train.samplers.batching import BatchingEngine
from ragenv_train.samplers.torch_engine import TorchEngine
from ragenv_train.self_test import Skipped

QWEN_SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}

# The work that is timed, on a GPU and under the interpreter.
_REPLIES = {"cuda": 128, "cpu": 2}
_REPLY_TOKENS = {"cuda": 64, "cpu": 2}
_PROMPT_TOKENS = {"cuda": 300, "cpu": 20}
_LAYER_TOKENS = {"cuda": 8192, "cpu": 384}
_OUTPUT_TOKENS = {"cuda": 512, "cpu": 8}
_REPEATS = {"cuda": 3, "cpu": 1}


def paged_sampler() -> str:
    """The GPU's sampler draws what the plain model would, from CUDA graphs."""
    policy = _policy()
    from ragenv_train.samplers.paged.engine import PagedEngine

    device = policy.backbone.device.type
    paged = PagedEngine(policy.sampling_copy(), str)
    gap = paged.check()
    plain = TorchEngine(policy.sampling_copy(), str)
    seconds = [
        _seconds(functools.partial(_sample, engine, device), device) for engine in (paged, plain)
    ]
    if device == "cuda" and not paged.runner.graphs.enabled:
        raise RunError("Its passes could not be captured as CUDA graphs.")
    rate = _REPLIES[device] * _REPLY_TOKENS[device] / seconds[0]
    return f"log-prob gap {gap:.1g}, {rate:,.0f} tokens/s, {_speed_up(*seconds)}"


def flash_attention() -> str:
    """FlashAttention on a prefix tree gives the outputs and gradients of plain attention."""
    backbone = _policy(num_hidden_layers=2).backbone
    if reason := why_no_flash(backbone, backbone.device):
        raise Skipped(reason)
    return _compare_layers(backbone, FastPaths(flash=True), FastPaths())


def compiled_layers() -> str:
    """The learner's layers compile, and give the outputs and gradients of the plain ones."""
    backbone = _policy(num_hidden_layers=2).backbone
    flash = not why_no_flash(backbone, backbone.device)
    return _compare_layers(backbone, FastPaths(flash, compiled=True), FastPaths(flash))


def fused_output() -> str:
    """The fused output layer gives the log-probs, entropies and gradients of the plain one."""
    policy = _policy(num_hidden_layers=2)
    device, dtype = policy.backbone.device, policy.backbone.dtype
    tokens = _OUTPUT_TOKENS[device.type]
    trial = OutputTrial(policy, device, tokens, LOGITS_PER_CHUNK[device.type])
    error = trial.check()
    seconds = [
        _seconds(functools.partial(trial.run, fused, dtype), device.type) for fused in (True, False)
    ]
    return f"error {error:.1g}, {_speed_up(*seconds)}"


def _compare_layers(backbone: Backbone, fast: FastPaths, plain: FastPaths) -> str:
    device = backbone.device
    trial = LayerTrial(backbone, device, _LAYER_TOKENS[device.type])
    error = trial.check(fast)
    seconds = [
        _seconds(functools.partial(trial.run, paths, backbone.dtype), device.type)
        for paths in (fast, plain)
    ]
    return f"error {error:.1g}, two layers {_speed_up(*seconds)}"


def _policy(**changes: int) -> Policy:
    device = hardware.choose_device(ModelSettings())
    if not kernels.run_on(device):
        raise Skipped("there is no GPU")
    dtype = hardware.choose_dtype(ModelSettings()) if device == "cuda" else "float32"
    config = Qwen2Config.from_dict(QWEN_SHAPE | changes) if device == "cuda" else tiny_config()
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
    return Policy(model, getattr(torch, dtype))


def _sample(engine: BatchingEngine, device: str) -> None:
    """Groups of 16 replies share a prompt."""
    replies = _REPLIES[device]
    prompts = np.random.default_rng(0).integers(2, 256, (replies, _PROMPT_TOKENS[device])).tolist()
    requests = [
        Request(
            tuple(prompts[number // 16]), _REPLY_TOKENS[device], Sampling(), number, frozenset()
        )
        for number in range(replies)
    ]

    async def together() -> None:
        await asyncio.gather(*map(engine.sample, requests))

    run_async(together())
    engine.sleep()


def _seconds(work: Callable[[], object], device: str) -> float:
    """The shortest of a few runs. On a GPU the first one also compiles and captures."""
    seconds = []
    for _ in range(_REPEATS[device]):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _speed_up(fast: float, plain: float) -> str:
    return f"{plain / fast:.2g} times as fast as the plain path"
