"""Fixed short prompts, on which two copies of a model can be compared."""

import numpy as np
import torch
from numpy.typing import NDArray

from ragenv.rollout import Sampling
from ragenv_train.learner.learner import Learner
from ragenv_train.models.layout import Branch

PROBE_IDS = tuple(range(40, 64))
PROBE_LENGTHS = (6, 12, 18, 24)
PROBE_SAMPLING = Sampling(0.7)  # Not 1, so that log-probs from before the temperature show up.


@torch.no_grad()
def probe(learner: Learner) -> NDArray[np.float32]:
    """The log-prob of every token after each of the prompts `PROBE_IDS[:length]`."""
    policy, ids = learner.networks.policy, np.array(PROBE_IDS)
    ends = [length - 1 for length in PROBE_LENGTHS]
    logprobs: torch.Tensor = policy(
        [Branch(ids, np.arange(len(ids)), 0)],
        lambda hidden: policy.distribution(hidden[ends], PROBE_SAMPLING).logprobs,
    )
    return logprobs.cpu().numpy()
