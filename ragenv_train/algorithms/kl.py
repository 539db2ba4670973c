"""Estimates of the KL divergence from a reference policy, and the control of its weight."""

from torch import Tensor

from ragenv_train.config.algorithm import KlSettings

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


class KlController:
    """The weight of the KL penalty in the reward. With `kl.target` it adapts (arXiv 1909.08593)."""

    def __init__(self, settings: KlSettings) -> None:
        self._settings = settings
        self.coef = settings.reward_coef

    def adapt(self, kl: float | None, episodes: int) -> None:
        """Move the weight after a step that measured `kl` on so many episodes."""
        if self._settings.target and kl is not None:
            error = min(max(kl / self._settings.target - 1, -_MAX_ERROR), _MAX_ERROR)
            horizons = min(episodes / self._settings.horizon, 1)  # Or the weight could go negative.
            self.coef *= 1 + error * horizons

    def restore(self, coef: float) -> None:
        """Take the weight from a checkpoint. A fixed weight follows the settings instead."""
        if self._settings.target and coef:
            self.coef = coef
