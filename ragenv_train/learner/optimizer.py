"""AdamW with gradient clipping, and the learning-rate schedule."""

import math

import torch
from torch import nn

from ragenv_train.config.settings import OptimizerSettings, UpdateSettings


class Optimizer:
    def __init__(self, module: nn.Module, settings: OptimizerSettings) -> None:
        self._settings = settings
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self.adamw = torch.optim.AdamW(
            self._weights,
            lr=settings.lr,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def step(self, lr_scale: float) -> float:
        """Apply the gradient unless it is not finite, clear it, and return its norm."""
        norm = float(nn.utils.clip_grad_norm_(self._weights, self._settings.max_grad_norm))
        if math.isfinite(norm):
            self.adamw.param_groups[0]["lr"] = self._settings.lr * lr_scale
            self.adamw.step()
        self.adamw.zero_grad()
        return norm


def lr_scale(step: int, steps: int, settings: UpdateSettings) -> float:
    """The share of the full learning rate at `step`, from 1 to `steps`. It is never 0."""
    rising = step / (settings.warmup_steps + 1)
    falling = (steps - step + 1) / (settings.decay_share * steps + 1)
    return min(1.0, rising, falling)
