"""Runs the networks over a batch before any weight changes. No pass is run that can be avoided."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ragenv_train.algorithms.advantages import Floats
from ragenv_train.learner.batch import Batch, Indices
from ragenv_train.learner.learner import Learner


@dataclass(frozen=True)
class TokenScores:
    """One number for each of a batch's N trained tokens."""

    logprobs_N: Floats
    """Under the policy. They are zeros if only `optimise` needs them, and gets them at no cost."""
    values_N: Floats
    """The critic's, or zeros if there is none."""
    reference_logprobs_N: Floats | None
    """Under the reference model, if a KL term needs it."""
    teacher_logprobs_N: Floats | None = None
    """Under the teacher, if there is one."""


def score(
    learner: Learner, batch: Batch, mini_batches: Sequence[Indices], step: int
) -> TokenScores:
    reference_logprobs_N = None
    if learner.settings.kl.needs_reference:
        with learner.networks.as_reference() as reference:
            reference_logprobs_N = learner.logprobs(batch, learner.sampling, reference)
    teacher_logprobs_N = None
    if teacher := learner.networks.teacher:
        teacher_logprobs_N = learner.logprobs(batch, learner.sampling, teacher)
    logprobs_N, values_N = learner.passes.retry_if_out_of_memory(
        lambda: _logprobs_and_values(learner, batch, mini_batches, step)
    )
    return TokenScores(logprobs_N, values_N, reference_logprobs_N, teacher_logprobs_N)


def _logprobs_and_values(
    learner: Learner, batch: Batch, mini_batches: Sequence[Indices], step: int
) -> Floats:
    """An array [2, N] of the policy's log-probs and the critic's values."""
    passes, critic = learner.passes, learner.networks.critic
    both_2N = np.zeros((2, len(batch)))
    passes.kept = None

    # The first mini-batch is trained under the old weights, so its training passes give old log-probs.
    first_covers_all = bool(mini_batches) and len(mini_batches[0]) == len(batch)
    critic_reads_policy = critic is not None and critic.backbone is None
    needs_policy = not first_covers_all or critic_reads_policy or learner.settings.kl.reward_coef
    if not needs_policy and critic is None:
        return both_2N

    micros = passes.plan(batch, np.arange(len(batch)))
    # If the whole update is one pass, its graph is kept, and `optimise` need not run it again.
    is_one_pass = first_covers_all and len(mini_batches) == len(micros) == 1
    keep_graph = is_one_pass and learner.trains_policy(step)
    for micro in micros:
        output = None
        if needs_policy:
            with torch.set_grad_enabled(keep_graph):
                output = passes.run_policy(batch, micro, learner.sampling)
            micro.store(both_2N[0], output.logprobs)
            if keep_graph:
                passes.kept = (micro, output)
        if critic is not None:
            with torch.no_grad():
                values = passes.run_critic(batch, micro, output.hidden if output else None)
            micro.store(both_2N[1], values)
    return learner.ranks.sum(both_2N)
