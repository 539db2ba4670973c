"""Every setting of a training run."""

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

from ragenv.config import ContextSettings, EnvSettings, RewardSettings, StreamSettings, TurnSettings
from ragenv.rollout.state_manager import SEEDS_PER_RUN, groups_per_tag
from ragenv.validation import Settings

TINY = "tiny"

Fraction = Annotated[float, Field(ge=0, le=1)]
_Beta = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Settings):
    name: str = Field(default="Qwen/Qwen2.5-0.5B-Instruct", min_length=1)
    """A Hugging Face name, a local folder, or `tiny`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a CUDA GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of matrix products; weights stay fp32. `auto` takes bf16 where it is faster."""


class TrainSettings(StreamSettings):
    temperature: PositiveFloat = 1.0
    """For sampling, and so for the learner too."""


class ValSettings(StreamSettings):
    groups: PositiveInt = 256
    """Held-out tasks."""
    group_size: PositiveInt = 1
    """Episodes per task."""
    tags: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The entries of `envs` to play; by default those of `train`."""
    first_seed: NonNegativeInt = 123
    """The environment seed of the first task; later tasks count up from it."""
    temperature: PositiveFloat = 0.5
    """For sampling."""
    every: PositiveInt = 10
    """Steps between validations. There is always one before the first step and after the last."""


class FilterSettings(Settings):
    ratio: float = Field(default=0.25, gt=0, le=1)
    """The share of groups to train on: those whose scores vary most. 1 keeps all."""

    def kept(self, groups: int) -> int:
        return math.floor(self.ratio * groups + 1e-9)


class AdvantageSettings(Settings):
    estimator: Literal["gae", "grpo"] = "gae"
    """`gae` trains a critic; `grpo` compares the members of a group."""
    gamma: Fraction = 1.0
    """GAE's discount per trained token."""
    lam: Fraction = 1.0
    """GAE's lambda."""


class LossSettings(Settings):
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


class UpdateSettings(Settings):
    epochs: PositiveInt = 1
    """Passes over each batch."""
    mini_batch_episodes: PositiveInt | None = 32
    """Episodes per optimiser step, at most; null takes the whole batch."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens per forward pass. It sets memory use and never changes the result."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rates rise from zero."""
    decay_share: Fraction = 0.0
    """The last share of the run, over which the learning rates fall linearly towards zero."""


class OptimizerSettings(Settings):
    lr: PositiveFloat
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are scaled down to this norm."""


class ActorSettings(OptimizerSettings):
    lr: PositiveFloat = 1e-6
    """The policy's learning rate."""
    freeze_embeddings: bool = False
    """Leave the input and output embeddings as they are."""
    frozen_layers: NonNegativeInt = 0
    """Leave this many of the first layers as they are. Needs `freeze_embeddings`."""

    @model_validator(mode="after")
    def _frozen_from_the_bottom(self) -> Self:
        if self.frozen_layers and not self.freeze_embeddings:
            raise ValueError("frozen_layers needs freeze_embeddings=true.")
        return self


class CriticSettings(OptimizerSettings):
    lr: PositiveFloat = 1e-5
    """The critic's learning rate."""
    backbone: Literal["own", "shared"] = "own"
    """The critic is a copy of the model, or only a value head that reads the policy's states."""


class RunSettings(Settings):
    format_version: Literal[1] = 1
    """The version of this file format."""
    env: str | None = None
    """The preset or Gymnasium id that the run starts from, as `--env` takes it."""
    profile: str = "gpu"
    """`gpu`, `laptop` or `tiny`; by default chosen from the model and the machine."""
    seed: int = Field(default=0, ge=0, lt=1 << 31)
    """Decides the training tasks and every other random draw."""
    steps: NonNegativeInt = 200
    """Rounds of sampling and updating."""
    out: str | None = None
    """The run folder; by default `runs/<env>-<model>-<seed>`."""
    saved_groups: NonNegativeInt = 1
    """Training groups written to `episodes/` per step. Validation episodes are all written."""
    model: ModelSettings = ModelSettings()
    envs: dict[str, EnvSettings] = Field(default_factory=dict)
    train: TrainSettings = TrainSettings()
    val: ValSettings = ValSettings()
    turn: TurnSettings = TurnSettings()
    context: ContextSettings = ContextSettings()
    reward: RewardSettings = RewardSettings()
    filter: FilterSettings = FilterSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    loss: LossSettings = LossSettings()
    update: UpdateSettings = UpdateSettings()
    actor: ActorSettings = ActorSettings()
    critic: CriticSettings = CriticSettings()

    @property
    def val_stream(self) -> ValSettings:
        return self.val.model_copy(update={"tags": self.val.tags or self.train.tags})

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        for name, stream in (("train", self.train), ("val", self.val_stream)):
            try:
                groups_per_tag(self.envs, stream)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if self.advantage.estimator == "grpo" and self.train.group_size < 2:
            raise ValueError(
                "GRPO compares episodes of one task: train.group_size must be 2 or more."
            )
        if self.filter.ratio < 1 and self.train.group_size < 2:
            raise ValueError(
                "The filter ranks groups by spread: set train.group_size to 2 or more, or "
                "filter.ratio=1."
            )
        if not self.filter.kept(self.train.groups):
            raise ValueError(
                f"filter.ratio={self.filter.ratio} keeps none of train.groups={self.train.groups}."
            )
        return self

    @model_validator(mode="after")
    def _seeds_are_apart(self) -> Self:
        first = self.train.first_seed + self.seed * SEEDS_PER_RUN
        last = first + self.steps * self.train.groups - 1
        if max(first, self.val.first_seed) <= min(last, self.val.first_seed + self.val.groups - 1):
            raise ValueError(
                f"Training uses the seeds {first} to {last}, which overlap validation's. Move "
                "train.first_seed or val.first_seed."
            )
        return self
