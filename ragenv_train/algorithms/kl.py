"""Estimates of the KL divergence from a reference policy, and the control of its weight."""

from torch import Tensor

_MAX_K3 = 10.0
_MAX_LOG_RATIO = 20.0
_MAX_ERROR = 0.2


def kl_estimate(logprobs_N: Tensor, reference_N: Tensor, kind: str) -> Tensor:
    """Schulman's estimators (joschu.net/blog/kl-approx.html), and the absolute difference."""
    difference = logprobs_N - reference_N
    if kind == "k3":
        difference = difference.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return ((-difference).exp() + difference - 1).clamp(-_MAX_K3, _MAX_K3)
    if kind == "k2":
        return difference**2 / 2
    return difference.abs() if kind == "abs" else difference


def adapted(coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The next weight under adaptive control (Ziegler et al., arXiv 1909.08593)."""
    error = min(max(kl / target - 1, -_MAX_ERROR), _MAX_ERROR)
    return coef * (1 + error * episodes / horizon)
