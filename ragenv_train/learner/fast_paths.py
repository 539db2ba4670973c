"""Switches on each of the learner's fast paths that agrees with the plain path on this machine."""

import functools
import gc
import logging

import torch
from torch import nn

from ragenv_train.learner.trials import LayerTrial, OutputTrial
from ragenv_train.models import llama
from ragenv_train.models.attention import FastPaths
from ragenv_train.models.backbone import Backbone
from ragenv_train.models.fallback import Unsuitable, attempt
from ragenv_train.models.policy import Policy

logger = logging.getLogger(__name__)

_MOST_TOKENS = 4096  # In a trial of the layers.
_OUTPUT_TOKENS = 16


def switch_on(network: nn.Module, name: str, device: torch.device, tokens_per_pass: int) -> None:
    """`network` is a policy, a critic or a backbone. It must not be sharded yet."""
    taken = []
    for backbone in (each for each in network.modules() if isinstance(each, Backbone)):
        backbone.fast = _choose_for_layers(
            backbone, name, device, min(tokens_per_pass, _MOST_TOKENS)
        )
        taken += ["FlashAttention"] * backbone.fast.flash
        taken += ["compiled layers"] * backbone.fast.compiled
    if isinstance(network, Policy):
        check = functools.partial(_check_output_layer, network, device)
        network.fused_output = bool(attempt(check, f"The {name} takes the plain output layer"))
        taken += ["a fused output layer"] * network.fused_output
    gc.collect()  # The layers of a trial refer to themselves, and would stay on the device.
    if taken:
        logger.info("The %s uses %s.", name, ", ".join(taken))


def why_no_flash(backbone: Backbone, device: torch.device) -> str | None:
    if not backbone.packed:
        return "the model cannot run on prefix trees"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "FlashAttention needs an Ampere GPU or a newer one"
    if device.type == "cuda" and backbone.dtype == torch.float32:
        return "FlashAttention does not run in fp32"
    return None


def _choose_for_layers(
    backbone: Backbone, name: str, device: torch.device, tokens: int
) -> FastPaths:
    trial = functools.cache(lambda: LayerTrial(backbone, device, tokens))

    def checked(fast: FastPaths) -> FastPaths:
        trial().check(fast)
        return fast

    def with_flash() -> FastPaths:
        if reason := why_no_flash(backbone, device):
            raise Unsuitable(reason)
        return checked(FastPaths(flash=True))

    chosen = attempt(with_flash, f"The {name} takes plain attention") or FastPaths()

    def with_compiled_layers() -> FastPaths:
        if not (backbone.packed and llama.is_llama_like(backbone.model)):
            raise Unsuitable("only those of Llama, Qwen2 and Qwen3 are compiled")
        logger.info("Compiling the %s's layers. The first time, this can take a minute.", name)
        return checked(chosen._replace(compiled=True))

    return attempt(with_compiled_layers, f"The {name} takes plain layers") or chosen


def _check_output_layer(policy: Policy, device: torch.device) -> bool:
    if not policy.has_linear_logits:
        raise Unsuitable("the model's logits have a bias or a cap")
    half_of_the_logits = _OUTPUT_TOKENS * policy.output_layer.out_features // 2
    OutputTrial(policy, device, _OUTPUT_TOKENS, half_of_the_logits).check()
    return True
