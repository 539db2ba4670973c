"""Fixed short prompts, on which two copies of a model can be compared."""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from ragenv.chat.message import Ids, PlacedImage, PlacedImages
from ragenv.images import Image
from ragenv.rollout import Sampling
from ragenv_train.models.image_processor import ImageProcessor
from ragenv_train.models.layout import Branch
from ragenv_train.models.policy import Policy, bar

PROBE_IDS = tuple(range(40, 64))
PROBE_LENGTHS = (6, 12, 18, 24)
PROBE_SAMPLING = Sampling(0.7)  # Not 1, so that log-probs from before the temperature show up.

_IMPOSSIBLE = -1e6
# It is not square, so that a mix-up of rows and columns shows.
_IMAGE = Image.of(np.random.default_rng(0).integers(0, 256, (64, 128, 3), dtype=np.uint8))
_BEFORE_IMAGE = 3


@torch.no_grad()
def probe(policy: Policy) -> NDArray[np.float32]:
    """The log-prob of every token after each of the prompts `PROBE_IDS[:length]`.

    If the model can be shown images, each prompt also holds one.
    """
    vision = policy.backbone.vision
    ids, last_positions, images = probe_prompt(vision.processor if vision else None)
    logprobs: torch.Tensor = policy(
        [Branch(np.array(ids), np.arange(len(ids)), 0, images)],
        lambda hidden: policy.distribution(hidden[last_positions], PROBE_SAMPLING).logprobs,
    )
    return logprobs.cpu().numpy()


def probe_in_fp32(policy: Policy) -> NDArray[np.float32]:
    """In bf16, a tiny change of the weights would flip some roundings, and look like a large one."""
    dtype = policy.backbone.dtype
    policy.backbone.dtype = torch.float32
    try:
        return probe(policy)
    finally:
        policy.backbone.dtype = dtype


@torch.no_grad()
def probe_plain_model(
    model: PreTrainedModel, processor: ImageProcessor | None = None
) -> NDArray[np.float32]:
    """The same log-probs, from plain transformers. With a `processor`, the prompts hold the image."""
    ids, last_positions, _ = probe_prompt(processor)
    inputs = {"input_ids": torch.tensor([ids])}
    if processor:
        inputs |= processor.model_inputs(_IMAGE, inputs["input_ids"])
    logits = model(**inputs, use_cache=False).logits[0, last_positions]
    logits = bar(logits, processor.reserved_ids if processor else ())
    logprobs: torch.Tensor = (logits / PROBE_SAMPLING.temperature).log_softmax(-1)
    return logprobs.numpy()


def largest_gap(one: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    """Between two results of a probe, among the tokens that can be sampled."""
    return float(np.abs(np.maximum(one, _IMPOSSIBLE) - np.maximum(other, _IMPOSSIBLE)).max())


def probe_prompt(processor: ImageProcessor | None) -> tuple[Ids, list[int], PlacedImages]:
    """The longest prompt, where each prompt ends in it, and its image if there is a `processor`."""
    own_ids = processor.expand(_IMAGE) if processor else ()
    ids = PROBE_IDS[:_BEFORE_IMAGE] + own_ids + PROBE_IDS[_BEFORE_IMAGE:]
    images = (PlacedImage(_IMAGE, _BEFORE_IMAGE, _BEFORE_IMAGE + len(own_ids)),) if own_ids else ()
    return ids, [length - 1 + len(own_ids) for length in PROBE_LENGTHS], images
