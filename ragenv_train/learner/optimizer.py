"""AdamW with gradient clipping, and the learning-rate schedule."""

import math

import torch
from torch import nn

from ragenv_train.config.algorithm import OptimizerSettings
from ragenv_train.models.weights import unsharded


class Optimizer:
    def __init__(self, module: nn.Module, settings: OptimizerSettings) -> None:
        self.settings = settings
        self.weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
        self.adamw = torch.optim.AdamW(
            self.weights.values(),
            lr=settings.lr,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def step(self, lr: float) -> float:
        """Apply the gradient unless it is not finite, clear it, and return its norm."""
        weights = list(self.weights.values())
        total = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        norm = float(unsharded(total))
        if math.isfinite(norm):
            if norm > self.settings.max_grad_norm:
                nn.utils.clip_grads_with_norm_(weights, self.settings.max_grad_norm, total)
            self.adamw.param_groups[0]["lr"] = lr
            self.adamw.step()
        self.adamw.zero_grad()
        return norm


def learning_rate(step: int, steps: int, settings: OptimizerSettings) -> float:
    """At `step`, from 1 to `steps`. It is never 0."""
    rising = min(1.0, step / (settings.warmup_steps + 1))
    left = min(1.0, (steps - step + 1) / (settings.decay_share * steps + 1))
    if settings.decay == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return settings.lr * min(rising, settings.final_lr_share + (1 - settings.final_lr_share) * left)
