"""The policy, critic and reference of one rank, built and placed."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from ragenv.errors import UsageError
from ragenv_train.algorithms.estimators import uses_critic
from ragenv_train.config.algorithm import AdvantageSettings, KlSettings, UpdateSettings
from ragenv_train.config.models import ActorSettings, CriticSettings, LoraSettings, ModelSettings
from ragenv_train.learner.critic import Critic
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.backbone import Backbone
from ragenv_train.models.loading import load_model, model_without_weights
from ragenv_train.models.lora import add_adapter
from ragenv_train.models.policy import Policy


@dataclass(frozen=True)
class NetworkSettings:
    actor: ActorSettings
    critic: CriticSettings
    lora: LoraSettings
    advantage: AdvantageSettings
    kl: KlSettings
    update: UpdateSettings
    seed: int


@dataclass
class Networks:
    policy: Policy
    critic: Critic | None = None
    reference: Policy | None = None
    """None if none is needed, or if it is the policy with its adapter off."""
    adapter: Any = None
    """peft's handle on the policy."""

    def named(self) -> dict[str, nn.Module]:
        modules = {"policy": self.policy, "critic": self.critic, "reference": self.reference}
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
    return Policy(model, getattr(torch, settings.dtype))


def build_networks(policy: Policy, settings: NetworkSettings, ranks: Ranks) -> Networks:
    networks = Networks(policy)
    if uses_critic(settings.advantage.estimator):
        networks.critic = _critic(policy, settings.critic, ranks)
    if settings.kl.needs_reference and not settings.lora.rank:
        networks.reference = copy.deepcopy(policy).requires_grad_(False)
    critic_backbone = networks.critic.backbone if networks.critic else None
    if settings.lora.rank:
        networks.adapter = add_adapter(policy.model, settings.lora, settings.seed)
        if critic_backbone:
            add_adapter(critic_backbone.model, settings.lora, settings.seed)
    policy.freeze(settings.actor.freeze_embeddings, settings.actor.frozen_layers)
    if settings.update.recompute_activations:
        policy.backbone.recompute_activations()
        if critic_backbone:
            critic_backbone.recompute_activations()
    for module in networks.named().values():
        ranks.place(module)
    return networks


def _critic(policy: Policy, settings: CriticSettings, ranks: Ranks) -> Critic:
    width = policy.output_layer.in_features
    if settings.backbone == "shared":
        return Critic(None, width)
    if settings.model is None:
        return Critic(copy.deepcopy(policy.backbone), width)
    if ranks.device.type == "meta":
        model = model_without_weights(settings.model, settings.subfolder)
    else:
        model = load_model(settings.model, subfolder=settings.subfolder, deferred=ranks.size > 1)
    if model.config.get_text_config().vocab_size < policy.output_layer.out_features:
        raise UsageError(f"critic.model={settings.model} has a smaller vocabulary than the policy.")
    value_head = getattr(model, "score", None)
    if value_head is None:
        other = Policy(model, policy.backbone.dtype, policy.backbone.packed)
        return Critic(other.backbone, other.output_layer.in_features)
    # It cannot be probed without an output layer, so it packs only if it is the policy's kind.
    packed = type(model.base_model) is type(policy.backbone.model) and policy.backbone.packed
    backbone = Backbone(cast(PreTrainedModel, model.base_model), policy.backbone.dtype, packed)
    return Critic(backbone, value_head)
