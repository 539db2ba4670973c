"""Estimates the memory that one worker needs, from networks that are built without their weights."""

from typing import NamedTuple, Self

import torch
from torch import nn

from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.logprobs import LOGITS_PER_CHUNK
from ragenv_train.learner.networks import Networks, as_policy, build_networks
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.backbone import Backbone, layers_of
from ragenv_train.models.loading import load_config, model_without_weights
from ragenv_train.models.policy import Policy
from ragenv_train.models.precision import matrices
from ragenv_train.samplers.cache_size import bytes_per_token, cache_tokens

# These were fitted to counted bytes on a CPU. `tests/ragenv_train/test_memory.py` checks them.
_BYTES_PER_LOGIT = 24
_BYTES_PER_ACTIVATION = 4.8  # For each number that goes into a matrix product or comes out of one.

_FP32 = 4
_BYTES_PER_FUSED_LOGIT = 12  # Two chunks in fp32, and their gradients in bf16.


class Memory(NamedTuple):
    """One worker's bytes by purpose, at the peak of each part of a step."""

    updating: dict[str, float]
    sampling: dict[str, float]


class Shapes(NamedTuple):
    """A run's models, on the meta device."""

    networks: Networks
    sampler: Policy
    parameters: int

    @classmethod
    def of(cls, settings: RunSettings) -> Self:
        """The models' configs must be on this machine."""
        model = model_without_weights(settings.model.name, settings.model.subfolder)
        policy = as_policy(model, settings.model, packed=False)
        sampler, parameters = policy.sampling_copy(), model.num_parameters()
        with torch.device("meta") as meta:
            networks = build_networks(policy, settings, Ranks(meta))
        return cls(networks, sampler, parameters)


def load_configs(settings: RunSettings, offline: bool = False) -> None:
    """See that the config of each of the run's models is on this machine."""
    for name, subfolder in (
        (settings.model.name, settings.model.subfolder),
        (settings.critic.model, settings.critic.subfolder),
        (settings.distill.teacher, settings.distill.subfolder),
    ):
        if name:
            load_config(name, subfolder, offline=offline)


def estimate_memory(settings: RunSettings, shapes: Shapes | None = None) -> Memory:
    """A sampler counts only if it shares the worker's device."""
    shapes = shapes or Shapes.of(settings)
    sampler: dict[str, float] = {}
    during_update: dict[str, float] = {}
    if not (settings.sampler.url or settings.sampler.replicas):
        is_torch = settings.sampler.engine == "torch"
        sampler = (_torch_sampler if is_torch else _vllm_sampler)(shapes, settings)
        if settings.sampler.staleness or not (is_torch or settings.sampler.free_cache):
            during_update = sampler
        elif is_torch:
            kept = ["sampler's weights"]
            if settings.model.device == "cuda" and not settings.sampler.eager:
                kept.append("sampler's pass")  # Its CUDA graphs hold on to that memory.
            during_update = {name: sampler[name] for name in kept}
    stored, passes = _learner(shapes.networks, settings)
    offloads = settings.update.offload and settings.model.device == "cuda"
    return Memory(stored | passes | during_update, sampler if offloads else stored | sampler)


def _learner(
    networks: Networks, settings: RunSettings
) -> tuple[dict[str, float], dict[str, float]]:
    """What it always holds, and what an update adds. The networks take turns to run."""
    modules, workers = networks.named().values(), settings.cluster.workers
    trained = sum(_bytes(module, only_trained=True) for module in modules) / workers
    backbones = [each for module in modules for each in module.modules() if type(each) is Backbone]
    tokens, vocabulary = settings.update.tokens_per_pass, networks.policy.output_layer.out_features
    logits = min(tokens * vocabulary, LOGITS_PER_CHUNK[settings.model.device])
    is_fused = settings.model.device == "cuda" and networks.policy.has_linear_logits
    is_fused = is_fused and not (settings.update.eager or settings.train.sampling.truncates)
    return {"weights": sum(map(_bytes, modules)) / workers, "optimisers": 2 * trained}, {
        "gradients": trained,
        "layers in use": max(_layers_in_use(module, settings) for module in modules),
        "activations": tokens * max(_saved_per_token(each, settings) for each in backbones),
        "logits": (_BYTES_PER_FUSED_LOGIT if is_fused else _BYTES_PER_LOGIT) * logits,
    }


def _layers_in_use(network: nn.Module, settings: RunSettings) -> float:
    """The copies of weights and of gradients that a pass makes. More workers do not shrink them."""
    layers = layers_of(network)
    if not layers:
        return 0
    inside = {id(weight) for layer in layers for weight in layer.parameters()}
    outside = [weight for weight in network.parameters() if id(weight) not in inside]
    embedding_gradient = max(weight.nbytes * weight.requires_grad for weight in outside)
    held = 1.5 * embedding_gradient  # Before it is added to the stored one.
    if settings.cluster.workers > 1:
        # FSDP gathers into a buffer and copies out of it, and it fetches one layer ahead.
        held = 2 * sum(weight.nbytes for weight in outside)
        if isinstance(network, Policy) and network.model.all_tied_weights_keys:
            held += embedding_gradient  # Each of its two uses gives one.
        held += max(3 * _bytes(layer) + _bytes(layer, only_trained=True) for layer in layers)
    if settings.model.dtype == "bfloat16" and not settings.update.recompute_activations:
        held += sum(map(_bytes, layers)) / 2  # The backward pass needs each matrix in bf16.
    return held


def _saved_per_token(backbone: Backbone, settings: RunSettings) -> float:
    """The bytes of activations that a token takes in a training pass."""
    layers, per_layer = len(layers_of(backbone)), _per_token_and_layer(backbone, settings)
    if not settings.update.recompute_activations:
        return layers * per_layer
    layer_input: int = _FP32 * backbone.model.config.get_text_config().hidden_size
    return layers * layer_input + 1.25 * per_layer  # One layer's, and some of their gradients.


def _per_token_and_layer(backbone: Backbone, settings: RunSettings) -> float:
    chosen = getattr(backbone.model.config.get_text_config(), "num_experts_per_tok", None) or 1
    numbers = 0
    for owner, name in matrices(backbone.model):
        matrix = getattr(owner, name)
        if not (settings.lora.rank and matrix.requires_grad):  # An adapter adds little.
            numbers += sum(matrix.shape[-2:]) * (chosen if matrix.ndim == 3 else 1)
    return _BYTES_PER_ACTIVATION * numbers / len(layers_of(backbone))


def _torch_sampler(shapes: Shapes, settings: RunSettings) -> dict[str, float]:
    model, sampler = settings.model, settings.sampler
    copy, config = shapes.sampler, shapes.sampler.model.config
    weights = 0 if settings.sampler_shares_weights else _bytes(copy)
    episodes = settings.train.groups * settings.train.group_size / settings.cluster.workers
    logits = min(episodes, sampler.max_replies) * copy.output_layer.out_features
    activations = sampler.batched_tokens * _per_token_and_layer(copy.backbone, settings)
    memory = {
        "sampler's weights": weights,
        "sampler's pass": max(_BYTES_PER_LOGIT * logits, activations),
    }
    if model.device == "cpu":
        memory["prepacked matrices"] = sum(getattr(*matrix).nbytes for matrix in matrices(copy))
    if sampler.cache_tokens or not has_unknown_gpu(settings):
        tokens = cache_tokens(config, settings)
        memory["full cache"] = tokens * bytes_per_token(config, model)
    return memory


def _vllm_sampler(shapes: Shapes, settings: RunSettings) -> dict[str, float]:
    sampler = settings.sampler
    weights = shapes.parameters * shapes.sampler.backbone.dtype.itemsize / sampler.tensor_parallel
    if settings.model.device == "cpu" or has_unknown_gpu(settings):
        return {"sampler's weights": weights}
    share = sampler.memory_share * torch.cuda.get_device_properties().total_memory
    return {"sampler's weights": weights, "full cache": max(0, share - weights)}


def has_unknown_gpu(settings: RunSettings) -> bool:
    """Whether the GPUs are on other machines, so that a share of their memory has no known size."""
    return settings.model.device == "cuda" and not torch.cuda.is_available()


def _bytes(module: nn.Module, only_trained: bool = False) -> int:
    weights = module.parameters()
    return sum(weight.nbytes for weight in weights if weight.requires_grad or not only_trained)
