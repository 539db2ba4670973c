"""The supervised loss, which the warm start and self-imitation share."""

import numpy as np

from ragenv.rollout import Sampling
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.learner import Learner


def accumulate_likelihood(
    learner: Learner,
    batch: Batch,
    temperature: float = 1.0,
    weight: float = 1.0,
    entropy_bonus: float = 0.0,
) -> tuple[float, float]:
    """Add the gradient of `weight` times the tokens' mean negative log-prob, less any bonus.

    Returns this rank's shares of the mean negative log-prob and of the mean entropy.
    """
    passes = learner.passes
    total_loss = total_entropy = 0.0
    for micro in passes.plan(batch, np.arange(len(batch))):
        output = passes.run_policy(batch, micro, Sampling(temperature))
        loss = -output.logprobs.sum() * (not micro.is_filler) / len(batch)
        entropy = output.entropies.sum() * (not micro.is_filler) / len(batch)
        total_loss += loss.item()
        total_entropy += entropy.item()
        if entropy_bonus:  # Its gradient takes several passes over all the logits.
            loss = loss - entropy_bonus * entropy
        (loss * (weight * learner.ranks.size)).backward()
    return total_loss, total_entropy
