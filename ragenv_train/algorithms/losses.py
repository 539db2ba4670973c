"""PPO's losses, per token. A mini-batch's loss is their sum under `token_weights`."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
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


def importance_weights(old_logprobs_N: Tensor, sampler_logprobs_N: Tensor, cap: float) -> Tensor:
    """Truncated importance weights, for tokens drawn from a policy that is not quite the learner's."""
    return (old_logprobs_N - sampler_logprobs_N).exp().clamp(max=cap).detach()


def token_weights(
    episode_N: NDArray[np.int64], aggregation: str, length: int
) -> NDArray[np.float64]:
    """Each token's share of the loss of the mini-batch that these tokens make up."""
    _, owner_N, counts_E = np.unique(episode_N, return_inverse=True, return_counts=True)
    divisors: dict[str, int | NDArray[np.int64]] = {
        "token-mean": len(episode_N),
        "seq-mean-token-sum": len(counts_E),
        "seq-mean-token-mean": len(counts_E) * counts_E[owner_N],
        "seq-mean-token-sum-norm": length,
    }
    return np.ones(len(episode_N)) / divisors[aggregation]


def value_loss(values_N: Tensor, old_values_N: Tensor, returns_N: Tensor, clip: float) -> Tensor:
    """Half the squared error of the value or of the clipped value, whichever is larger."""
    clipped = values_N.clamp(old_values_N - clip, old_values_N + clip)
    return 0.5 * torch.maximum((values_N - returns_N) ** 2, (clipped - returns_N) ** 2)
