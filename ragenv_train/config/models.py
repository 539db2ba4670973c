"""The settings of the models and of where they run."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ragenv.validation import Settings
from ragenv_train.config.algorithm import OptimizerSettings

TINY = "tiny"


class ModelSettings(Settings):
    name: str = Field(default="Qwen/Qwen2.5-0.5B-Instruct", min_length=1)
    """A Hugging Face name, a local folder, a run folder, or `tiny`."""
    subfolder: str = ""
    """Where in that repository or folder the model is."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a CUDA GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of matrix products; weights stay fp32. `auto` takes bf16 where it is faster."""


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
    """The critic is a model of its own, or only a value head that reads the policy's states."""
    model: str | None = None
    """Its starting weights, with a trained value head or without; by default the policy's."""
    subfolder: str = ""
    """Where in that repository or folder they are."""

    @model_validator(mode="after")
    def _has_weights_to_start_from(self) -> Self:
        if self.model and self.backbone == "shared":
            raise ValueError("model needs backbone=own.")
        if not self.model:
            self.refuse_unused({"subfolder"}, "model")
        return self


class LoraSettings(Settings):
    rank: NonNegativeInt = 0
    """Above 0, only adapters of this rank are trained, in the policy and in the critic."""
    alpha: PositiveFloat | None = None
    """An adapter is scaled by this over its rank; by default by 1."""
    target_modules: str | tuple[str, ...] = "all-linear"
    """The layers that get an adapter, as peft takes them."""


class SamplerSettings(Settings):
    engine: Literal["auto", "torch", "vllm"] = "auto"
    """`auto` takes vLLM on a GPU if it is installed, and with `url`."""
    url: str | None = Field(default=None, pattern=r"^https?://[^/@\s]+(/v1)?/?$")
    """A running vLLM server to sample from. Its weights are replaced."""
    served_model: str | None = None
    """The name under which that server has this model, if it is not the same."""
    weights_folder: str | None = None
    """Where weights are written for a vLLM in another process; by default a temporary folder."""
    replicas: NonNegativeInt = 0
    """Samplers on devices of their own. With 0, each learner's device has one."""
    staleness: NonNegativeInt = 0
    """Updates that an episode's first turn may lag behind. Above 0, sampling overlaps updates."""
    max_replies: PositiveInt = 1024
    """Replies that one sampler generates at once."""
    batched_tokens: PositiveInt = 4096
    """Tokens per forward pass of a sampler."""
    tensor_parallel: PositiveInt = 1
    """vLLM: GPUs per sampler."""
    memory_share: float = Field(default=0.5, gt=0, le=1)
    """vLLM: the share of a GPU's memory that it takes."""
    eager: bool = False
    """vLLM: no compiling and no CUDA graphs. It starts sooner and samples more slowly."""
    free_cache: bool = True
    """vLLM: sleep during updates, giving back its memory, if it shares a GPU with the learner."""
    seconds: PositiveFloat = 600.0
    """How long a server may take over one request."""


@dataclass(frozen=True)
class EngineSettings:
    """What a sampling engine needs of a run's settings."""

    model: ModelSettings
    sampler: SamplerSettings
    seed: int
    longest_context: int


class ClusterSettings(Settings):
    workers: PositiveInt = 1
    """Learner processes, one per GPU, over which the models are sharded."""
    workers_per_node: PositiveInt | None = None
    """Spread them over `workers` / this many nodes; by default they are packed."""
    env_workers: NonNegativeInt = 0
    """Processes that play the episodes, for slow environments. With 0, the main one does."""
    address: str | None = None
    """An existing Ray cluster: `auto`, or `host:port`. By default a private one is started."""
    max_restarts: NonNegativeInt = 3
    """How often the run goes back to its last checkpoint after losing a worker."""
    start_seconds: PositiveFloat = 60.0
    """How long to wait for the cluster to make room for the workers."""
    call_seconds: PositiveFloat = 3600.0
    """How long a worker may take over one update, one batch or its start."""

    @model_validator(mode="after")
    def _fills_its_nodes(self) -> Self:
        if self.workers % (self.workers_per_node or 1):
            raise ValueError("workers must be a multiple of workers_per_node.")
        return self
