"""Compares the learner's fast paths with its plain ones, in their outputs and in their gradients.

A trial runs on a copy of a network's first two layers, before the network is sharded. So one rank's failure
leaves no other waiting for it. Rounding to bf16 costs every model a different accuracy, so both paths
are measured against the plain one in fp32.
"""

import copy
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ragenv.rollout import Sampling
from ragenv_train.models import compiled
from ragenv_train.models.attention import FastPaths
from ragenv_train.models.backbone import Backbone, layers_of
from ragenv_train.models.deferred import read_in
from ragenv_train.models.fallback import require_close
from ragenv_train.models.layout import Branch
from ragenv_train.models.policy import Policy

_LAYERS = 2
_ROW_TOKENS = 256
_WINDOW = 100  # A sliding window is narrowed to this, so that it cuts some keys off.
_TEMPERATURE = 0.7

# A fast path may be this many times as far from fp32 as the plain path is, plus the least tolerance.
# In bf16, right paths have been up to 2.8 times as far, with SmolLM2-360M.
_TIMES_PLAIN_ERROR = 6
_LEAST_TOLERANCE = 1e-3

Network = TypeVar("Network", Backbone, Policy)

Results = list[Tensor]
"""Outputs, and the gradients that follow from them."""


class LayerTrial:
    """The compiler tunes its kernels for the first pass that it sees, so `tokens` should be many."""

    def __init__(self, backbone: Backbone, device: torch.device, tokens: int) -> None:
        self._backbone = _first_layers(backbone).to(device)
        generator = torch.Generator().manual_seed(0)
        for name, weight in self._backbone.named_parameters():
            if "lora_B" in name:  # At zero, an adapter would show none of its faults.
                weight.detach().copy_(0.01 * torch.randn(weight.shape, generator=generator))
        for owner in (*self._backbone.modules(), self._backbone.model.config):
            if window := vars(owner).get("sliding_window"):
                vars(owner)["sliding_window"] = min(window, _WINDOW)
        self._branches = _tree(tokens)
        self._dtype = backbone.dtype
        self._exact = self.run(FastPaths(), torch.float32)
        self._plain = self.run(FastPaths(), self._dtype)

    def run(self, fast: FastPaths, dtype: torch.dtype) -> Results:
        """One pass without a gradient, and one with."""
        backbone = self._backbone
        backbone.fast, backbone.dtype = fast, dtype
        with torch.no_grad():
            scored = backbone(self._branches)
        trained = [w for w in backbone.parameters() if w.requires_grad and w.ndim > 1]
        return [scored, *_with_gradients([backbone(self._branches)], trained)]

    def check(self, fast: FastPaths) -> float:
        """Return the largest relative error, or raise an error if the path fails."""
        found = self.run(fast, self._dtype)
        if fast.compiled:
            compiled.require_compiler()
        return _compare(found, self._plain, self._exact)


class OutputTrial:
    def __init__(
        self, policy: Policy, device: torch.device, tokens: int, logits_per_chunk: int
    ) -> None:
        self._policy = _first_layers(policy).to(device)
        self._logits_per_chunk = logits_per_chunk
        self._dtype = policy.backbone.dtype
        ids = np.random.default_rng(0).integers(40, 64, tokens + 1)
        with torch.no_grad():
            self._hidden = self._policy.backbone([Branch(ids[:-1], np.arange(tokens), 0)]).float()
        self._targets = torch.from_numpy(ids[1:]).to(device)

    def run(self, fused: bool, dtype: torch.dtype) -> Results:
        from ragenv_train.learner.fused_output import fused_logprobs

        policy, hidden, targets = self._policy, self._hidden, self._targets
        policy.backbone.dtype = dtype
        inputs = [hidden.requires_grad_(), policy.output_layer.weight.requires_grad_()]
        if fused:
            outputs = fused_logprobs(policy, hidden, targets, _TEMPERATURE, self._logits_per_chunk)
        else:
            logprobs = policy.distribution(hidden, Sampling(_TEMPERATURE)).logprobs
            entropies = -(logprobs.exp() * logprobs).sum(-1)
            outputs = logprobs.gather(1, targets[:, None])[:, 0], entropies
        return _with_gradients(outputs, inputs)

    def check(self) -> float:
        """Return the largest relative error, or raise an error if the path fails."""
        fused, plain = self.run(True, self._dtype), self.run(False, self._dtype)
        return _compare(fused, plain, self.run(False, torch.float32))


def _first_layers(network: Network) -> Network:
    """A copy without the later layers, whose weights are never copied or read."""
    layers = layers_of(network)
    later = {id(layer): None for layer in layers[_LAYERS:]}
    short = copy.deepcopy(network, later)
    for module in short.modules():
        if isinstance(module, nn.ModuleList) and None in list(module):
            del module[_LAYERS:]
    read_in(short.parameters())
    return short


def _tree(tokens: int) -> list[Branch]:
    """Rows that each fork from the first at its middle."""
    rng = np.random.default_rng(0)
    trunk = Branch(rng.integers(40, 64, _ROW_TOKENS), np.arange(_ROW_TOKENS), 0)
    half = _ROW_TOKENS // 2
    branches = [trunk]
    for first in range(_ROW_TOKENS, max(tokens, _ROW_TOKENS + 1), half):
        ids = np.concatenate([trunk.ids[:half], rng.integers(40, 64, half)])
        branches.append(Branch(ids, np.r_[:half, first : first + half], half))
    return branches


def _with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Results:
    """The gradients are those of a fixed sum of the outputs, with weights that look random."""
    results = [output.detach() for output in outputs]
    if not inputs:
        return results
    weights = [
        torch.arange(1.0, each.numel() + 1, device=each.device).sin().view_as(each).to(each.dtype)
        for each in outputs
    ]
    return [*results, *torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)]


def _compare(fast: Results, plain: Results, exact: Results) -> float:
    """The largest relative error of `fast`. Each must be about as small as that of `plain`."""
    errors = []
    for found, twin, expected in zip(fast, plain, exact, strict=True):
        length = float(expected.norm()) or 1.0
        error, plain_error = (float((each - expected).norm()) / length for each in (found, twin))
        require_close("results", error, _TIMES_PLAIN_ERROR * plain_error + _LEAST_TOLERANCE)
        errors.append(error)
    return max(errors)
