"""What `--dry-run` says about the size of a run."""

import math
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM

from ragenv.errors import UsageError
from ragenv_train.algorithms.estimators import uses_critic
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.loading import load_config

_GIB = 2**30
_FP32 = 4
_TRAINING_BYTES = 3 * _FP32  # A gradient and AdamW's two moments.


def describe(settings: RunSettings) -> Iterator[str]:
    train, update = settings.train, settings.update
    played = train.groups * train.group_size
    by_share = settings.filter.rank == "variance_share"
    kept = (
        played
        if by_share
        else math.floor(settings.filter.ratio * train.groups + 1e-9) * train.group_size
    )
    parts = math.ceil(kept / (update.mini_batch_episodes or kept))
    yield (
        f"A step plays {played} episodes ({train.groups} tasks x {train.group_size}) and trains on "
        f"{'up to ' * by_share}{kept}: {parts * update.epochs} optimiser steps of "
        f"{math.ceil(kept / parts)} episodes. "
        f"Validation plays {settings.val.groups * settings.val.group_size}."
    )
    try:
        parameters, memory = memory_per_worker(settings)
    except UsageError:
        yield "There is no memory estimate: the model's config is not on this machine."
        return
    shares = ", ".join(f"{name} {size / _GIB:.1f}" for name, size in memory.items())
    yield (
        f"{parameters / 1e6:,.0f}M parameters. Memory per worker, roughly: "
        f"{sum(memory.values()) / _GIB:.1f} GiB ({shares}), and the sampler's cache."
    )


def memory_per_worker(settings: RunSettings) -> tuple[int, dict[str, float]]:
    """The model's parameter count, and bytes by purpose."""
    config = load_config(settings.model.name, settings.model.subfolder, offline=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    total = trained = model.num_parameters()
    body = model.num_parameters(exclude_embeddings=True)
    matrices = [
        layer.weight.shape for layer in model.base_model.modules() if type(layer) is torch.nn.Linear
    ]
    if settings.lora.rank:
        trained = sum(settings.lora.rank * sum(shape) for shape in matrices)
    elif settings.actor.freeze_embeddings:
        trained = body
    own_critic = uses_critic(settings.advantage.estimator) and settings.critic.backbone == "own"
    own_reference = settings.kl.needs_reference and not settings.lora.rank
    models = (1 + own_critic) * (
        _FP32 * total + _TRAINING_BYTES * trained
    ) + own_reference * _FP32 * total
    number = 2 if settings.model.dtype == "bfloat16" else _FP32
    # Each matrix product keeps its input and its output; norms and gates keep about as much again.
    per_token = 2 * number * sum(sum(shape) for shape in matrices)
    if settings.update.recompute_activations:
        text = config.get_text_config()
        per_token = (
            per_token / text.num_hidden_layers + _FP32 * text.hidden_size * text.num_hidden_layers
        )
    sampler = settings.sampler
    prepacks = settings.model.dtype == "bfloat16" and settings.model.device == "cpu"
    return total, {
        "models and optimisers": models / settings.cluster.workers,
        "activations": per_token * settings.update.micro_batch_tokens,
        "sampler": 0
        if sampler.url or sampler.replicas
        else (1 + prepacks) * number * total / sampler.tensor_parallel,
    }
