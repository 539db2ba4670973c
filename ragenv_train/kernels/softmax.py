"""The log-sum and entropy of a softmax, and their gradient, each in one reading of the logits.

Throughout, the distribution of a row is the softmax of `scale` times its fp32 logits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 4096


class Rows(NamedTuple):
    """What the backward pass knows of each row. All are contiguous, with one number per row."""

    targets: Tensor
    log_sums: Tensor
    entropies: Tensor
    logprob_grads: Tensor
    entropy_grads: Tensor


def plain_log_sum_and_entropy(logits: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    logprobs = (logits * scale).log_softmax(-1)
    return (logits * scale).logsumexp(-1), -(logprobs.exp() * logprobs).sum(-1)


def log_sum_and_entropy(logits: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """For each row, the log of the softmax's denominator, and the entropy."""
    rows, vocabulary = logits.shape
    log_sums, entropies = logits.new_empty(rows), logits.new_empty(rows)
    _log_sum_and_entropy[rows,](
        logits, log_sums, entropies, scale, vocabulary, _COLUMNS, num_warps=8
    )
    return log_sums, entropies


@triton.jit
def _log_sum_and_entropy(
    logits: tl.tensor,
    log_sums: tl.tensor,
    entropies: tl.tensor,
    scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With d = score - highest, `total` sums exp(d) and `moment` sums d exp(d).

    Both are kept up to date as the highest score rises. The entropy is log(total) - moment / total.
    """
    row = tl.program_id(0).to(tl.int64)
    own_logits = logits + row * VOCABULARY
    highest = tl.load(own_logits) * scale
    total = tl.zeros_like(highest)
    moment = tl.zeros_like(highest)
    for first in range(0, VOCABULARY, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        inside = column < VOCABULARY
        scores = tl.load(own_logits + column, inside, float("-inf")) * scale
        raised = tl.maximum(highest, tl.max(scores, 0))
        shift = highest - raised
        weights = tl.exp(scores - raised)
        moment = tl.exp(shift) * (moment + shift * total)
        moment += tl.sum(weights * tl.where(inside, scores - raised, 0.0), 0)
        total = tl.exp(shift) * total + tl.sum(weights, 0)
        highest = raised
    tl.store(log_sums + row, highest + tl.log(total))
    tl.store(entropies + row, tl.log(total) - moment / total)


def plain_logit_gradient(
    logits: Tensor, first_id: int, scale: float, rows: Rows, dtype: torch.dtype
) -> Tensor:
    targets, log_sums, entropies, logprob_grads, entropy_grads = (each[:, None] for each in rows)
    logprobs = logits * scale - log_sums
    is_target = first_id + torch.arange(logits.shape[1], device=logits.device) == targets
    from_logprob = logprob_grads * (is_target.float() - logprobs.exp())
    from_entropy = -entropy_grads * logprobs.exp() * (logprobs + entropies)
    return (scale * (from_logprob + from_entropy)).to(dtype)


def logit_gradient(
    logits: Tensor, first_id: int, scale: float, rows: Rows, dtype: torch.dtype
) -> Tensor:
    """The loss's gradient for `logits`, whose columns are the vocabulary's from `first_id` on."""
    count, width = logits.shape
    gradient = torch.empty_like(logits, dtype=dtype)
    _logit_gradient[count, triton.cdiv(width, _COLUMNS)](
        logits, gradient, *rows, first_id, width, scale, _COLUMNS, num_warps=8
    )
    return gradient


@triton.jit(do_not_specialize=["first_id"])
def _logit_gradient(
    logits: tl.tensor,
    gradient: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    entropies: tl.tensor,
    logprob_grads: tl.tensor,
    entropy_grads: tl.tensor,
    first_id: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = row * width + column
    logprobs = tl.load(logits + place, column < width, 0.0) * scale - tl.load(log_sums + row)
    probabilities = tl.exp(logprobs)
    is_target = (first_id + column == tl.load(targets + row)).to(tl.float32)
    result = tl.load(logprob_grads + row) * (is_target - probabilities)
    result -= tl.load(entropy_grads + row) * probabilities * (logprobs + tl.load(entropies + row))
    tl.store(gradient + place, (scale * result).to(gradient.dtype.element_ty), column < width)
