"""Fixed short prompts, on which two copies of a model can be compared."""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from ragenv.rollout import Sampling
from ragenv_train.models.layout import Branch
from ragenv_train.models.policy import Policy

PROBE_IDS = tuple(range(40, 64))
PROBE_LENGTHS = (6, 12, 18, 24)
PROBE_SAMPLING = Sampling(0.7)  # Not 1, so that log-probs from before the temperature show up.

_LAST_POSITIONS = [length - 1 for length in PROBE_LENGTHS]


@torch.no_grad()
def probe(policy: Policy) -> NDArray[np.float32]:
    """The log-prob of every token after each of the prompts `PROBE_IDS[:length]`."""
    ids = np.array(PROBE_IDS)
    logprobs: torch.Tensor = policy(
        [Branch(ids, np.arange(len(ids)), 0)],
        lambda hidden: policy.distribution(hidden[_LAST_POSITIONS], PROBE_SAMPLING).logprobs,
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
def probe_plain_model(model: PreTrainedModel) -> NDArray[np.float32]:
    """The same log-probs, from plain transformers."""
    logits: torch.Tensor = model(input_ids=torch.tensor([PROBE_IDS]), use_cache=False).logits[0]
    return (logits[_LAST_POSITIONS] / PROBE_SAMPLING.temperature).log_softmax(-1).numpy()
