"""The policy, critic, reference and teacher of one rank, built and placed."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ragenv.errors import UsageError, first_line
from ragenv_train import kernels
from ragenv_train.algorithms.estimators import uses_critic
from ragenv_train.config.algorithm import DistillSettings
from ragenv_train.config.models import ModelSettings
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner import fast_paths
from ragenv_train.learner.critic import Critic
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.backbone import Backbone
from ragenv_train.models.families import takes_images
from ragenv_train.models.image_processor import ImageProcessor
from ragenv_train.models.loading import load_model, load_tokenizer, model_without_weights
from ragenv_train.models.lora import add_adapter
from ragenv_train.models.policy import Policy
from ragenv_train.models.probe import largest_gap, probe_in_fp32, probe_plain_model
from ragenv_train.models.vision import Vision

_IMAGE_PROBE_TOLERANCE = 1e-2


@dataclass
class Networks:
    policy: Policy
    critic: Critic | None = None
    reference: Policy | None = None
    """None if none is needed, or if it is the policy with its adapter off."""
    adapter: Any = None
    """peft's handle on the policy."""
    teacher: Policy | None = None

    def named(self) -> dict[str, nn.Module]:
        modules = {
            "policy": self.policy,
            "critic": self.critic,
            "reference": self.reference,
            "teacher": self.teacher,
        }
        return {name: module for name, module in modules.items() if module is not None}

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[Policy]:
        """The reference model. With an adapter, that is the policy with the adapter scaled to 0."""
        # peft's own switch also changes which weights require gradients, which FSDP must not see.
        layers: list[Any] = [each for each in self.policy.modules() if hasattr(each, "lora_A")]
        scales = [layer.scaling["default"] for layer in layers]
        for layer in layers:
            layer.scaling["default"] = 0.0
        try:
            yield self.reference or self.policy
        finally:
            for layer, scale in zip(layers, scales, strict=True):
                layer.scaling["default"] = scale


def load_policy(settings: ModelSettings, seed: int, *, deferred: bool = False) -> Policy:
    """If `deferred`, its weights stay in their files until `Ranks.place` reads them."""
    model = load_model(settings.name, seed, settings.subfolder, deferred=deferred)
    if model.get_output_embeddings() is None:
        raise UsageError(f"{settings.name} is not a language model.")
    return as_policy(model, settings)


def as_policy(model: PreTrainedModel, settings: ModelSettings, packed: bool = True) -> Policy:
    """A vision-language model is refused unless it reads an image as plain transformers does."""
    dtype = getattr(torch, settings.dtype)
    if not takes_images(model.config):
        return Policy(model, dtype, packed)
    options = settings.image_processor
    processor = ImageProcessor(settings.name, settings.subfolder, model.config, options)
    vision = Vision(model.base_model, processor)
    is_pretrained = getattr(model.config.vision_config, "is_pretrained", True)
    if settings.train_vision is False or (settings.train_vision is None and is_pretrained):
        vision.freeze()
    if model.device.type == "meta":
        return Policy(model, dtype, packed, vision)
    expected = probe_plain_model(model.eval(), processor)
    policy = Policy(model, dtype, packed, vision)
    gap = largest_gap(probe_in_fp32(policy), expected)
    if not gap < _IMAGE_PROBE_TOLERANCE:
        raise UsageError(
            f"{settings.name} reads images in an unsupported way: ragenv's log-probs are {gap:.2g} "
            "nats from those of transformers."
        )
    return policy


def adapt(policy: Policy, settings: RunSettings) -> Any:
    """Add the policy's adapter, and return peft's handle on it."""
    vision = policy.backbone.vision
    return add_adapter(policy.model, settings.lora, settings.seed, vision.tower if vision else ())


def check_teacher(model: ModelSettings, distill: DistillSettings) -> None:
    """The teacher scores the policy's own ids, so each id must mean the same to both."""
    if not distill.teacher:
        return
    own = load_tokenizer(model.name, model.subfolder).get_vocab()
    try:
        teachers = load_tokenizer(distill.teacher, distill.subfolder).get_vocab()
    except UsageError as error:
        raise UsageError(f"distill.teacher: {first_line(error)}") from error
    if not own.items() <= teachers.items():
        raise UsageError(
            f"distill.teacher={distill.teacher} has another vocabulary than {model.name}. Choose a "
            "teacher of the same family."
        )


def build_networks(policy: Policy, settings: RunSettings, ranks: Ranks) -> Networks:
    networks = Networks(policy)
    if settings.lora.rank and policy.backbone.vision:
        policy.backbone.vision.freeze()
    if uses_critic(settings.advantage.estimator):
        networks.critic = Critic(
            *_critic_parts(policy, settings, ranks),
            hidden=settings.critic.hidden or 0,
            seed=settings.seed,
            sees_progress=bool(settings.critic.sees_progress),
        )
    if settings.distill.teacher:
        networks.teacher = _teacher(policy, settings, ranks)
    if settings.kl.needs_reference and not settings.lora.rank:
        networks.reference = copy.deepcopy(policy).requires_grad_(False)
    critic_backbone = networks.critic.backbone if networks.critic else None
    if settings.lora.rank:
        networks.adapter = adapt(policy, settings)
        if critic_backbone:
            add_adapter(critic_backbone.model, settings.lora, settings.seed)
    if kernels.run_on(ranks.device.type) and not settings.update.eager:
        for name, module in networks.named().items():
            fast_paths.switch_on(module, name, ranks.device, settings.update.tokens_per_pass)
    policy.freeze(settings.actor.freeze_embeddings, settings.actor.frozen_layers)
    if settings.update.recompute_activations:
        policy.backbone.recompute_activations()
        if critic_backbone:
            critic_backbone.recompute_activations()
    for module in networks.named().values():
        ranks.place(module)
    return networks


def _teacher(policy: Policy, settings: RunSettings, ranks: Ranks) -> Policy:
    name, subfolder = str(settings.distill.teacher), settings.distill.subfolder
    model = _other_model(name, subfolder, ranks)
    if model.get_output_embeddings() is None:
        raise UsageError(f"distill.teacher={name} is not a language model.")
    own = settings.model.updated({"name": name, "subfolder": subfolder, "train_vision": False})
    return as_policy(model, own, policy.backbone.packed).requires_grad_(False)


def _other_model(name: str, subfolder: str, ranks: Ranks) -> PreTrainedModel:
    if ranks.device.type == "meta":
        return model_without_weights(name, subfolder)
    return load_model(name, subfolder=subfolder, deferred=ranks.size > 1)


def _critic_parts(
    policy: Policy, run: RunSettings, ranks: Ranks
) -> tuple[Backbone | None, int | nn.Linear]:
    """The critic's backbone if it has one, and its trained head or the width of a new one."""
    settings, width = run.critic, policy.output_layer.in_features
    if settings.backbone == "shared":
        return None, width
    if settings.model is None:
        return copy.deepcopy(policy.backbone), width
    model = _other_model(settings.model, settings.subfolder, ranks)
    if model.config.get_text_config().vocab_size < policy.output_layer.out_features:
        raise UsageError(f"critic.model={settings.model} has a smaller vocabulary than the policy.")
    value_head = getattr(model, "score", None)
    if value_head is None:
        own = run.model.updated({"name": settings.model, "subfolder": settings.subfolder})
        other = as_policy(model, own, policy.backbone.packed)
        return other.backbone, other.output_layer.in_features
    # It cannot be probed without an output layer, so it packs only if it is the policy's kind.
    packed = type(model.base_model) is type(policy.backbone.model) and policy.backbone.packed
    backbone = Backbone(cast(PreTrainedModel, model.base_model), policy.backbone.dtype, packed)
    return backbone, value_head
