"""Estimates the memory that one worker needs, from the model's config alone."""

import torch
from transformers import AutoModelForCausalLM

from ragenv_train.algorithms.estimators import uses_critic
from ragenv_train.config.settings import RunSettings
from ragenv_train.models.loading import load_config

_FP32 = 4
_TRAINING_BYTES = 3 * _FP32  # A gradient and AdamW's two moments.


def estimate_memory(settings: RunSettings) -> tuple[int, dict[str, float]]:
    """The model's parameter count, and one worker's bytes by purpose."""
    config = load_config(settings.model.name, settings.model.subfolder, offline=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = [layer for layer in model.base_model.modules() if type(layer) is torch.nn.Linear]
    widths = sum(layer.in_features + layer.out_features for layer in layers)
    total = trained = model.num_parameters()
    if settings.lora.rank:
        trained = settings.lora.rank * widths
    elif settings.actor.freeze_embeddings:
        trained = model.num_parameters(exclude_embeddings=True)

    models = _FP32 * total + _TRAINING_BYTES * trained
    if uses_critic(settings.advantage.estimator) and settings.critic.backbone == "own":
        models *= 2
    if settings.kl.needs_reference and not settings.lora.rank:
        models += _FP32 * total

    bytes_per_number = 2 if settings.model.dtype == "bfloat16" else _FP32
    # Each matrix product keeps its input and its output; norms and gates keep about as much again.
    per_token = 2 * bytes_per_number * widths
    if settings.update.recompute_activations:
        text = config.get_text_config()
        layer_inputs = _FP32 * text.hidden_size * text.num_hidden_layers
        per_token = per_token / text.num_hidden_layers + layer_inputs

    sampler = bytes_per_number * total / settings.sampler.tensor_parallel
    if settings.sampler.url or settings.sampler.replicas:
        sampler = 0  # It is in another process.
    elif settings.model.dtype == "bfloat16" and settings.model.device == "cpu":
        sampler *= 2  # It keeps a prepacked copy too.
    return total, {
        "models and optimisers": models / settings.cluster.workers,
        "activations": per_token * settings.update.micro_batch_tokens,
        "sampler": sampler,
    }
