"""The output layer, log-probs and entropies as one step of autograd. It needs Triton.

It keeps two numbers for each token, and no logits. The logits are in fp32, only a chunk of them exists
at a time, and each pass reads them once.
"""

from typing import Any

import torch
from torch import Tensor

from ragenv_train.kernels import softmax
from ragenv_train.models.policy import Policy
from ragenv_train.models.precision import product_in_fp32

_ALIGNMENT = 128  # Products are fastest when their sizes are multiples of this.


def fused_logprobs(
    policy: Policy, hidden: Tensor, targets: Tensor, temperature: float, logits_per_chunk: int
) -> tuple[Tensor, Tensor]:
    """The log-prob of `targets[i]` after `hidden[i]`, and the entropy there."""
    function: Any = _FusedOutput
    scale = policy.logit_factor / (temperature or 1.0)
    weight, dtype = policy.output_layer.weight, policy.backbone.dtype
    logprobs, entropies = function.apply(hidden, weight, targets, scale, dtype, logits_per_chunk)
    return logprobs, entropies


class _FusedOutput(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: float,
        dtype: torch.dtype,
        logits_per_chunk: int,
    ) -> tuple[Tensor, Tensor]:
        """A chunk is some tokens, with the whole vocabulary."""
        hidden, rounded = hidden.to(dtype), weight.to(dtype)
        size = _chunk_size(logits_per_chunk // len(weight))
        chunks = []
        for states, own_targets in zip(hidden.split(size), targets.split(size), strict=True):
            logits = product_in_fp32(states, rounded.T)
            picked = logits.gather(1, own_targets[:, None])[:, 0]
            chunks.append((picked, *softmax.log_sum_and_entropy(logits, scale)))
        picked, log_sums, entropies = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, weight, targets, log_sums, entropies)
        ctx.scale, ctx.logits_per_chunk = scale, logits_per_chunk
        return picked * scale - log_sums, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """A chunk is all tokens, with part of the vocabulary. So the weight's gradient needs no sum."""
        hidden, weight, targets, log_sums, entropies = ctx.saved_tensors
        logprob_grads, entropy_grads = (gradient.contiguous() for gradient in gradients)
        rows = softmax.Rows(targets, log_sums, entropies, logprob_grads, entropy_grads)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        size = _chunk_size(ctx.logits_per_chunk // len(hidden))
        for first in range(0, len(weight), size):
            part = weight[first : first + size].to(hidden.dtype)
            logits = product_in_fp32(hidden, part.T)
            logit_grad = softmax.logit_gradient(logits, first, ctx.scale, rows, hidden.dtype)
            hidden_grad += product_in_fp32(logit_grad, part)
            if weight_grad is not None:
                weight_grad[first : first + size] = product_in_fp32(logit_grad.T, hidden)
        return hidden_grad, weight_grad, None, None, None, None


def _chunk_size(most: int) -> int:
    return most // _ALIGNMENT * _ALIGNMENT or max(1, most)
