"""The settings of the models and of where they run."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ragenv.config.validation import Needs, Settings, Unless, Url
from ragenv_train.config.algorithm import OptimizerSettings

_NO_SERVER = Unless("sampler.url")


class ModelSettings(Settings):
    name: str = Field(default="Qwen/Qwen2.5-0.5B-Instruct", min_length=1)
    """The model to train: a Hugging Face name, a local folder, a run folder, `tiny`, `micro` or
    `tiny-vision`."""
    subfolder: str = ""
    """The subfolder of that repository or folder that holds the model."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device that the model runs on. `auto` chooses a CUDA GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of matrix products. Weights stay in fp32. `auto` uses bf16 where it is faster."""
    train_vision: Annotated[bool | None, Unless("lora.rank")] = None
    """Train a vision-language model's vision tower too. By default only that of `tiny-vision` is
    trained. A frozen tower encodes each image only once."""
    image_processor: dict[str, Any] = Field(default_factory=dict)
    """Settings for a vision-language model's image processor, such as `max_pixels`. By default an
    image is one tile in SmolVLM, and up to 1,024 tokens in Qwen-VL."""


class ActorSettings(OptimizerSettings):
    lr: PositiveFloat = 1e-6
    """The policy's learning rate."""
    freeze_embeddings: bool = False
    """Do not train the input and output embeddings."""
    frozen_layers: NonNegativeInt = 0
    """Do not train this many of the first layers. This needs `freeze_embeddings`."""

    @model_validator(mode="after")
    def _frozen_from_the_bottom(self) -> Self:
        if self.frozen_layers and not self.freeze_embeddings:
            raise ValueError("frozen_layers needs freeze_embeddings=true.")
        return self


class CriticSettings(OptimizerSettings):
    lr: PositiveFloat = 1e-5
    """The critic's learning rate."""
    backbone: Literal["own", "shared"] = "own"
    """Whether the critic is a model of its `own`, or a value head on the policy (`shared`)."""
    hidden: NonNegativeInt | None = None
    """The width of a hidden layer in the value head. With 0, the head is linear. By default it is
    128 with `backbone=shared`, and else 0."""
    policy_weight: Annotated[NonNegativeFloat, Needs("critic.backbone", "shared")] = 0.0
    """With `backbone=shared`, the weight with which the critic's loss trains the policy's layers
    too. With 0, it trains only the head."""
    sees_progress: bool | None = None
    """Also tell the critic how many turns the episode has had, and how many of them changed
    nothing in the environment. The policy is not told. By default this is on with
    `backbone=shared`."""
    model: str | None = None
    """The model that the critic starts from, with or without a trained value head. By default it
    starts from the policy's weights."""
    subfolder: str = ""
    """The subfolder of that repository or folder that holds the critic's model."""

    @model_validator(mode="after")
    def _has_weights_to_start_from(self) -> Self:
        if self.model and self.backbone == "shared":
            raise ValueError("model needs backbone=own.")
        if self.subfolder and not self.model:
            raise ValueError("subfolder has no effect without model.")
        return self


class LoraSettings(Settings):
    rank: NonNegativeInt = 0
    """The rank of the LoRA adapters. Above 0, the policy and the critic train only adapters."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by this divided by its rank. By default the scale is 1."""
    target_modules: str | tuple[str, ...] = "all-linear"
    """The layers that get an adapter, in the form that peft's `target_modules` takes."""


class SamplerSettings(Settings):
    engine: Literal["auto", "torch", "vllm"] = "auto"
    """What generates the replies. `auto` is vLLM on a GPU if it is installed, or if `url` is set."""
    url: Url | None = Field(default=None, pattern=r"^https?://[^/@\s]+(/v1)?/?$")
    """The address of a running vLLM server to sample from. The run replaces that server's weights."""
    served_model: Annotated[str | None, Needs("sampler.url")] = None
    """The name under which that server serves the model, if it differs from `model.name`."""
    weights_folder: str | None = None
    """The folder through which weights reach a vLLM in another process. By default it is a
    temporary folder."""
    replicas: NonNegativeInt = 0
    """How many samplers get devices of their own. With 0, each learner shares its device with one."""
    staleness: NonNegativeInt = 0
    """By how many updates an episode's first turn may lag behind the learner. Above 0, sampling
    goes on during updates."""
    max_replies: PositiveInt = 1024
    """The most replies that one sampler generates at once."""
    batched_tokens: PositiveInt = 4096
    """The most tokens in one forward pass of a sampler."""
    cache_tokens: Annotated[PositiveInt | None, Unless("sampler.engine", "vllm")] = None
    """For how many tokens the torch sampler keeps keys and values. By default they take up to 2.5 GiB
    on a CPU. On a GPU they take `memory_share`, or what the learner leaves if that is less. It is
    raised if one request needs more. In a model with recurrent layers, each reply's state comes on
    top."""
    tensor_parallel: Annotated[PositiveInt, _NO_SERVER, Unless("sampler.engine", "torch")] = 1
    """With vLLM, how many GPUs each sampler spans."""
    memory_share: Annotated[float, _NO_SERVER] = Field(default=0.5, gt=0, le=1)
    """The share of a GPU's memory that vLLM takes, or that the torch sampler's cache may take."""
    eager: bool = False
    """Sample on a GPU without CUDA graphs and compiled kernels. It starts sooner but is slower."""
    free_cache: Annotated[bool, _NO_SERVER, Unless("sampler.engine", "torch")] = True
    """Make vLLM sleep during updates and give back its memory, if it shares the learner's GPU."""
    seconds: Annotated[PositiveFloat, Needs("sampler.url")] = 600.0
    """How many seconds a vLLM server may take to answer one request."""


class ClusterSettings(Settings):
    workers: PositiveInt = 1
    """How many learner processes there are, one per GPU. The models are sharded across them."""
    workers_per_node: PositiveInt | None = None
    """How many workers go on each node. By default they are packed onto as few nodes as possible."""
    env_workers: NonNegativeInt = 0
    """How many extra processes play episodes, for slow environments. With 0, the main one does."""
    address: str | None = None
    """The address of an existing Ray cluster, as `auto` or `host:port`. By default the run starts a
    private one."""
    max_restarts: NonNegativeInt = 3
    """How many times the run may go back to its last checkpoint after losing a worker."""
    start_seconds: PositiveFloat = 60.0
    """How many seconds to wait for the cluster to make room for the workers."""
    call_seconds: PositiveFloat = 3600.0
    """How many seconds a worker may take to start, to make one update or to play one batch."""

    @model_validator(mode="after")
    def _fills_its_nodes(self) -> Self:
        if self.workers % (self.workers_per_node or 1):
            raise ValueError("workers must be a multiple of workers_per_node.")
        return self
