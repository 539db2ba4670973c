"""PPO's losses, per token. The learner divides their sum by the mini-batch's token count."""

from typing import NamedTuple

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


class PolicyLoss(NamedTuple):
    loss_N: Tensor
    clipped_N: Tensor
    dual_clipped_N: Tensor


def policy_loss(
    logprobs_N: Tensor,
    old_logprobs_N: Tensor,
    advantages_N: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float,
) -> PolicyLoss:
    """The clipped objective (arXiv 1707.06347), with the dual clip of arXiv 1912.09729."""
    ratio = (logprobs_N - old_logprobs_N).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    plain = -advantages_N * ratio
    clipped = -advantages_N * ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = torch.maximum(plain, clipped)
    cap = -advantages_N * dual_clip
    capped = (advantages_N < 0) & (loss > cap)
    return PolicyLoss(torch.where(capped, cap, loss), clipped > plain, capped)


def value_loss(values_N: Tensor, old_values_N: Tensor, returns_N: Tensor, clip: float) -> Tensor:
    """Half the squared error of the value or of the clipped value, whichever is larger."""
    clipped = values_N.clamp(old_values_N - clip, old_values_N + clip)
    return 0.5 * torch.maximum((values_N - returns_N) ** 2, (clipped - returns_N) ** 2)
