"""Every setting of a training run."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ragenv.config import ContextSettings, EnvSettings, RewardSettings, StreamSettings, TurnSettings
from ragenv.rollout import Sampling
from ragenv.rollout.state_manager import SEEDS_PER_RUN, groups_per_tag
from ragenv.validation import Settings
from ragenv_train.config.algorithm import (
    FIXED_SHARE_FILTERS,
    GROUP_ESTIMATORS,
    AdvantageSettings,
    AspoSettings,
    FilterSettings,
    Fraction,
    KlSettings,
    LossSettings,
    OptimizerSettings,
    UpdateSettings,
)
from ragenv_train.config.models import (
    ActorSettings,
    ClusterSettings,
    CriticSettings,
    LoraSettings,
    ModelSettings,
    SamplerSettings,
)

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Part = TypeVar("Part", bound="DataclassInstance")

_Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)
]


class TrainSettings(StreamSettings):
    temperature: PositiveFloat = 1.0
    """For sampling, and so for the learner too."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together reach this probability."""
    top_k: PositiveInt | None = None
    """Sample among this many of the likeliest tokens."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k)


class ValSettings(TrainSettings):
    groups: PositiveInt = 256
    """Held-out tasks."""
    group_size: PositiveInt = 1
    """Episodes per task."""
    tags: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The entries of `envs` to play; by default those of `train`."""
    first_seed: NonNegativeInt = 123
    """The environment seed of the first task; later tasks count up from it."""
    temperature: NonNegativeFloat = 0.5
    """For sampling. 0 is greedy."""
    every: PositiveInt | None = 10
    """Steps between validations. There is always one after the last step."""
    max_turns: PositiveInt | None = None
    """Replies per episode; by default `turn.max_turns`."""
    baselines: bool = True
    """Play random, blind and oracle on these tasks once, for the report."""
    before_training: bool = True
    """Validate at step 0."""


class WarmStartSettings(OptimizerSettings):
    source: _Names = ()
    """`oracle`, or files of episodes, demonstrations, chats or meow-tea-taro's JSONL."""
    episodes: PositiveInt = 1000
    """How many to take from each source, at most."""
    epochs: PositiveInt = 1
    """Passes over them."""
    batch_episodes: PositiveInt = 8
    """Episodes per optimiser step."""
    lr: PositiveFloat = 1e-5
    """The learning rate."""
    decay_share: Fraction = 0.5
    """The last share of the steps, over which the learning rate falls."""


class CheckpointSettings(Settings):
    every: PositiveInt | None = 20
    """Steps between checkpoints. There is also one at the end, on Ctrl-C, and at each new best."""
    keep: PositiveInt = 2
    """How many of the latest stay."""
    keep_best: bool = True
    """The one with the best validation stays too."""
    repo: str | None = Field(default=None, pattern=r"^[\w.-]+/[\w.-]+$")
    """A Hugging Face repository to upload checkpoints to, and to resume from if none is here."""


class WandbSettings(Settings):
    project: str | None = None
    """Log to Weights & Biases, under this project."""
    name: str | None = None
    """The run's name there; by default its folder's."""
    mode: Literal["offline", "online"] = "offline"
    """`offline` needs no account, and `wandb sync` uploads it later."""
    train_episodes: NonNegativeInt = 8
    """Training episodes in the table of each validated step."""
    val_episodes: NonNegativeInt = 20
    """Validation episodes in it."""


class RunSettings(Settings):
    format_version: Literal[1] = 1
    """The version of this file format."""
    env: str | None = None
    """The preset, tag or Gymnasium id that the run starts from, as `--env` takes it."""
    profile: str = "gpu"
    """`gpu`, `laptop` or `tiny`; by default chosen from the model and the machine."""
    seed: int = Field(default=0, ge=0, lt=1 << 31)
    """Decides the training tasks and every other random draw."""
    steps: NonNegativeInt = 200
    """Rounds of sampling and updating."""
    epochs: PositiveFloat | None = None
    """Passes over the training tasks, if they are finite. It replaces `steps`."""
    out: str | None = None
    """The run folder; by default `runs/<env>-<model>-<seed>`."""
    saved_groups: NonNegativeInt = 1
    """Training groups written to `episodes/` per step. Validation episodes are all written."""
    custom: dict[str, Any] = Field(default_factory=dict)
    """Your own settings, such as `custom.scale=2`, for your functions that take `custom`."""
    model: ModelSettings = ModelSettings()
    envs: dict[str, EnvSettings] = Field(default_factory=dict)
    train: TrainSettings = TrainSettings()
    val: ValSettings = ValSettings()
    turn: TurnSettings = TurnSettings()
    context: ContextSettings = ContextSettings()
    reward: RewardSettings = RewardSettings()
    filter: FilterSettings = FilterSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    aspo: AspoSettings = AspoSettings()
    kl: KlSettings = KlSettings()
    loss: LossSettings = LossSettings()
    update: UpdateSettings = UpdateSettings()
    actor: ActorSettings = ActorSettings()
    critic: CriticSettings = CriticSettings()
    lora: LoraSettings = LoraSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    wandb: WandbSettings = WandbSettings()
    sampler: SamplerSettings = SamplerSettings()
    cluster: ClusterSettings = ClusterSettings()

    def part(self, kind: type[Part]) -> Part:
        """The settings of one part of the trainer. `kind` is a dataclass that names those it needs."""
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})

    @property
    def headline(self) -> str:
        return f"Profile {self.profile}: {self.model.name} in {self.model.dtype}."

    @property
    def val_stream(self) -> ValSettings:
        return self.val.model_copy(update={"tags": self.val.tags or self.train.tags})

    @property
    def uses_ray(self) -> bool:
        cluster = self.cluster
        spread = cluster.workers > 1 or cluster.env_workers or self.sampler.replicas
        return bool(spread or cluster.address)

    @property
    def longest_context(self) -> int:
        return max(self.context.updated(env.context).max_tokens for env in self.envs.values())

    @model_validator(mode="after")
    def _tags_agree(self) -> Self:
        for name, stream in (("train", self.train), ("val", self.val_stream)):
            try:
                groups_per_tag(self.envs, stream)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        for tag, env in self.envs.items():
            try:
                self.turn.updated(env.turn)
                self.context.updated(env.context)
            except ValueError as error:
                raise ValueError(f"envs.{tag}, under turn or context: {error}") from None
            if "train_on" in env.context:
                raise ValueError(f"envs.{tag}: context.train_on must be the same for all tags.")
        return self

    @model_validator(mode="after")
    def _groups_suffice(self) -> Self:
        estimator = self.advantage.estimator
        keeps_a_share = self.filter.rank in FIXED_SHARE_FILTERS
        if self.train.group_size < 2:
            if estimator in GROUP_ESTIMATORS or self.aspo.enabled:
                who = estimator.upper() if estimator in GROUP_ESTIMATORS else "ASPO"
                raise ValueError(
                    f"{who} compares episodes of one task: train.group_size must be 2 or more."
                )
            if (keeps_a_share and self.filter.ratio < 1) or self.filter.rank == "variance_share":
                raise ValueError(
                    "The filter ranks groups by spread: set train.group_size to 2 or more, or "
                    "filter.ratio=1."
                )
        if keeps_a_share and not self.filter.groups_kept(self.train.groups):
            raise ValueError(
                f"filter.ratio={self.filter.ratio} keeps none of train.groups={self.train.groups}."
            )
        return self

    @model_validator(mode="after")
    def _placement_works(self) -> Self:
        sampler = self.sampler
        if sampler.url and (sampler.replicas or sampler.engine == "torch"):
            raise ValueError("sampler.url is the one sampler: drop sampler.replicas and engine.")
        if self.update.offload and sampler.staleness:
            raise ValueError("update.offload needs sampler.staleness=0: the learner is never idle.")
        per_node = self.cluster.workers_per_node or self.cluster.workers
        if (
            sampler.tensor_parallel > 1
            and not sampler.replicas
            and per_node % sampler.tensor_parallel
        ):
            raise ValueError(
                "A sampler spans sampler.tensor_parallel of a node's workers, so that must divide "
                "them. Change it, or give the samplers their own GPUs with sampler.replicas."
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
