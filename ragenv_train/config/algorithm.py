"""The settings of the mathematics."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ragenv.validation import Settings

GROUP_ESTIMATORS = ("grpo", "rloo", "gigpo", "reinforce_pp_baseline")
CRITIC_ESTIMATORS = ("gae", "bi_level_gae")
ESTIMATORS = (*CRITIC_ESTIMATORS, "reinforce_pp", *GROUP_ESTIMATORS)
FIXED_SHARE_FILTERS = ("std", "std_rev", "max_mean")

Fraction = Annotated[float, Field(ge=0, le=1)]
_KlKind = Literal["k1", "abs", "k2", "k3"]


class FilterSettings(Settings):
    rank: str = "std"
    """The filter: `std`, `std_rev`, `max_mean`, `variance_share`, or your own as `file.py:name`."""
    ratio: float = Field(default=0.25, gt=0, le=1)
    """The share of the groups to train on. With `variance_share`, it is a share of their variance."""

    def groups_kept(self, played: int) -> int:
        return math.floor(self.ratio * played + 1e-9)  # 0.29 * 100 is just under 29.


class AdvantageSettings(Settings):
    estimator: str = "gae"
    """`gae`, `bi_level_gae`, `grpo`, `rloo`, `gigpo`, `reinforce_pp[_baseline]`, or an import path."""
    gamma: Fraction = 1.0
    """The discount per sampled token, for GAE and `reinforce_pp`."""
    lam: Fraction = 1.0
    """GAE's lambda."""
    turn_gamma: Fraction = 0.95
    """The discount per turn, for `bi_level_gae` and `gigpo`."""
    divide_by_std: bool = True
    """For `grpo` and `gigpo`."""
    length_weight: bool = False
    """For `grpo` and `gigpo`: divide an episode's advantage by its length over the mean length."""
    step_weight: NonNegativeFloat = 1.0
    """For `gigpo`: the weight of the comparison among turns from the same state."""


class AspoSettings(Settings):
    enabled: bool = False
    """Shift the advantages of successful episodes by how early they first used a tool."""
    delta: float = -2.0
    """The strength. Below 0, earlier is better."""
    k: NonNegativeFloat = 0.7
    """The shift is at most this share of the episode's mean advantage."""
    marks: tuple[Literal["call", "fence", "tag"], ...] = Field(default=("call",), min_length=1)
    """What counts as tool use: a recorded call, a code fence, or a `code`, `pre` or `python` tag."""
    require_clean_run: bool = False
    """An episode with a failed tool call does not qualify."""


class KlSettings(Settings):
    reward_coef: NonNegativeFloat = 0.0
    """Weight of the KL from the reference that is taken off each token's reward."""
    reward_estimator: _KlKind = "k1"
    """How that KL is estimated."""
    target: PositiveFloat | None = None
    """`reward_coef` adapts to keep the KL near this; by default it is fixed."""
    horizon: PositiveInt = 10_000
    """Episodes over which it adapts."""
    loss_coef: NonNegativeFloat = 0.0
    """Weight of the KL that is added to the loss."""
    loss_estimator: _KlKind = "k3"
    """How that KL is estimated."""

    @property
    def needs_reference(self) -> bool:
        return bool(self.reward_coef or self.loss_coef)

    @model_validator(mode="after")
    def _something_to_adapt(self) -> Self:
        if not self.reward_coef:
            self.refuse_unused({"target"}, "reward_coef")
        return self


class LossSettings(Settings):
    policy: str = "ppo"
    """The policy's loss: `ppo`, `gspo`, `cispo`, or your own as `file.py:name`."""
    clip_low: Fraction = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.28
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: float = Field(default=3.0, gt=1)
    """Bound on the ratio where the advantage is negative."""
    value_clip: PositiveFloat = 0.5
    """How far a value may move from its pre-update estimate before it is clipped."""
    entropy: NonNegativeFloat = 0.001
    """Weight of the entropy bonus."""
    aggregation: Literal[
        "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = "token-mean"
    """How token losses become a mini-batch's loss. A sequence is an episode."""
    norm_length: PositiveInt | None = None
    """The divisor of `seq-mean-token-sum-norm`; by default the batch's longest episode."""
    importance_cap: float | None = Field(default=None, ge=1)
    """Weight tokens by learner over sampler probability, up to this. By default 2 with staleness."""
    skip_unfinished: bool = False
    """No loss on an episode that a limit ended or cut. It still counts in baselines."""
    skip_void: bool = False
    """No loss on an episode without one valid action or answer. It still counts in baselines."""


class UpdateSettings(Settings):
    epochs: PositiveInt = 1
    """Passes over each batch."""
    mini_batch_episodes: PositiveInt | None = 32
    """Episodes per optimiser step, at most; null takes the whole batch."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens per forward pass. It sets memory use, and changes the result only by rounding."""
    critic_warmup: NonNegativeInt = 0
    """First steps in which only the critic is trained."""
    recompute_activations: bool = False
    """Activation checkpointing: a third more computing, for much less memory."""
    offload: bool = False
    """Keep the learner's weights and optimiser state off the GPU while the sampler runs."""


class OptimizerSettings(Settings):
    lr: PositiveFloat
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.999,
    )
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are scaled down to this norm."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from zero."""
    decay_share: Fraction = 0.0
    """The last share of the steps, over which the learning rate falls."""
    decay: Literal["linear", "cosine"] = "linear"
    """The shape of that fall."""
    final_lr_share: Fraction = 0.0
    """The share of `lr` that it falls towards."""
