"""Takes one optimiser step per mini-batch.

Each token's weight in the loss is fixed for its whole mini-batch, so how that is cut into passes, or
spread over ranks, never changes its gradient. Three log-probs are kept apart: the sampler's, the
old policy's (the ratio's denominator) and the current policy's.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ragenv.user_metrics import Means, collect_metrics
from ragenv_train.algorithms import losses
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.kl import kl_estimate
from ragenv_train.learner.batch import Batch, Indices
from ragenv_train.learner.estimate import Estimates
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.optimizer import learning_rate
from ragenv_train.learner.packing import MicroBatch
from ragenv_train.learner.passes import PolicyOutput
from ragenv_train.learner.score import TokenScores


@dataclass(frozen=True)
class _MiniBatch:
    """What stays fixed during one optimiser step. The arrays span the whole batch."""

    batch: Batch
    tokens: Indices
    step: int
    scores: TokenScores
    estimates: Estimates
    weights_N: Floats
    old_logprobs_N: Floats | None
    """None in the first mini-batch, where the current policy still is the old one."""
    episode_log_ratio_N: Floats | None


@dataclass
class _Measured:
    """What one rank saw in its passes."""

    means: Means = field(default_factory=Means)
    """Metrics that are means over tokens."""
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Metrics that add up over the passes."""

    def merge(self, other: "_Measured") -> None:
        self.means.merge(other.means)
        for name, value in other.sums.items():
            self.sums[name] += value


def optimise(
    learner: Learner,
    batch: Batch,
    mini_batches: Sequence[Indices],
    scores: TokenScores,
    estimates: Estimates,
    step: int,
) -> dict[str, float]:
    """Update the policy and the critic, and return the metrics of the update."""
    settings = learner.settings
    optimizers = dict(learner.optimizers)
    if not learner.trains_policy(step):
        del optimizers["policy"]
    lrs = {name: learning_rate(step, settings.steps, o.settings) for name, o in optimizers.items()}

    old_logprobs_N = scores.logprobs_N.copy()
    own = _Measured()
    norms: dict[str, list[float]] = {name: [] for name in optimizers}
    for number, tokens in enumerate(mini_batches):
        known_old_N = old_logprobs_N if number > 0 else None
        mini_batch = _MiniBatch(
            batch=batch,
            tokens=tokens,
            step=step,
            scores=scores,
            estimates=estimates,
            weights_N=_token_weights(learner, batch, tokens),
            old_logprobs_N=known_old_N,
            episode_log_ratio_N=_episode_log_ratios(learner, batch, tokens, known_old_N),
        )
        accumulate = functools.partial(_accumulate_gradient, learner, mini_batch)
        logprobs_N, measured = learner.passes.retry_if_out_of_memory(accumulate)
        if number == 0:
            old_logprobs_N[tokens] = learner.ranks.sum(logprobs_N)[tokens]
        for name, optimizer in optimizers.items():
            norms[name].append(optimizer.step(lrs[name]))
        own.merge(measured)

    metrics = {
        "logprob_gap": batch.logprob_gap(old_logprobs_N),
        "policy/lr": lrs.get("policy", 0.0),
        "learner/trained_tokens": sum(map(len, mini_batches)) // settings.update.epochs,
    }
    if not mini_batches:
        return metrics
    for name, values in norms.items():
        metrics[f"{name}/grad_norm"] = fmean(values)
    all_norms = [norm for values in norms.values() for norm in values]
    metrics["learner/skipped_steps"] = sum(not math.isfinite(norm) for norm in all_norms)
    metrics["learner/row_tokens"] = sum(map(len, batch.rows)) * settings.update.epochs
    total = _Measured()
    for measured in learner.ranks.gather(own):
        total.merge(measured)
    metrics["learner/packed_tokens"] = total.sums.pop("packed_tokens")
    mean_losses = {name: loss / len(mini_batches) for name, loss in total.sums.items()}
    return metrics | mean_losses | total.means.result()


def _token_weights(learner: Learner, batch: Batch, tokens: Indices) -> Floats:
    settings = learner.settings.loss
    length = settings.norm_length or int(np.bincount(batch.episode_N).max())
    weights_N = np.zeros(len(batch))
    weights_N[tokens] = losses.token_weights(batch.episode_N[tokens], settings.aggregation, length)
    return weights_N


def _episode_log_ratios(
    learner: Learner, batch: Batch, tokens: Indices, old_logprobs_N: Floats | None
) -> Floats | None:
    """For each token, its episode's mean log ratio; or None if the loss does not use it.

    An episode may be spread over several passes and ranks, so this takes a round of its own.
    """
    if not losses.uses_episode_ratio(learner.settings.loss.policy):
        return None
    if old_logprobs_N is None:
        return np.zeros(len(batch))
    log_ratio_N = learner.logprobs(batch, learner.sampling, tokens=tokens) - old_logprobs_N
    mean_E: Floats = np.bincount(batch.episode_N, log_ratio_N) / np.bincount(batch.episode_N)
    return mean_E[batch.episode_N]


def _accumulate_gradient(learner: Learner, mini_batch: _MiniBatch) -> tuple[Floats, _Measured]:
    """Run this rank's forward and backward passes over one mini-batch. Returns their log-probs."""
    passes, ranks, batch = learner.passes, learner.ranks, mini_batch.batch
    trains_policy = learner.trains_policy(mini_batch.step)
    logprobs_N, measured = np.zeros(len(batch)), _Measured()
    for micro, output in passes.kept_or_planned(batch, mini_batch.tokens):
        seen = _Measured()
        seen.sums["packed_tokens"] = micro.size
        with torch.set_grad_enabled(trains_policy):
            output = output or passes.run_policy(batch, micro, learner.sampling)
            loss = _policy_loss(learner, mini_batch, micro, output, seen)
        # FSDP averages gradients over the ranks, and the weights already divide by all tokens.
        if trains_policy:
            (loss * ranks.size).backward()
        if learner.networks.critic:
            loss = _value_loss(learner, mini_batch, micro, output, seen)
            (loss * ranks.size).backward()
        micro.store(logprobs_N, output.logprobs)
        if not micro.is_filler:
            measured.merge(seen)
    return logprobs_N, measured


def _policy_loss(
    learner: Learner,
    mini_batch: _MiniBatch,
    micro: MicroBatch,
    output: PolicyOutput,
    seen: _Measured,
) -> Tensor:
    """One pass's share of the policy's loss, with the entropy bonus and the KL term."""
    settings, kl, batch = learner.settings.loss, learner.settings.kl, mini_batch.batch
    logprobs = output.logprobs

    def in_pass(values_N: Floats) -> Tensor:
        return logprobs.new_tensor(values_N[micro.tokens])

    old_N, episode_N = mini_batch.old_logprobs_N, mini_batch.episode_log_ratio_N
    tokens = losses.Tokens(
        logprobs_N=logprobs,
        old_logprobs_N=logprobs.detach() if old_N is None else in_pass(old_N),
        advantages_N=in_pass(mini_batch.estimates.advantages_N),
        entropies_N=output.entropies,
        episode_log_ratio_N=None if episode_N is None else in_pass(episode_N),
        step=mini_batch.step,
    )
    with collect_metrics() as logged:
        result = losses.policy_loss(tokens, settings)
    seen.means.merge(logged, prefix="custom/")
    per_token = result.metrics | {"policy/entropy": output.entropies}

    loss = result.loss_N
    if settings.importance_cap:
        ratios = losses.importance_weights(
            tokens.old_logprobs_N, in_pass(batch.sampler_logprobs_N), settings.importance_cap
        )
        was_sampled = in_pass(batch.sampled_N.astype(float)) > 0
        loss = loss * torch.where(was_sampled, ratios, 1.0)
    weights = in_pass(mini_batch.weights_N) * (not micro.is_filler)
    seen.sums["policy/loss"] = (weights * loss).sum().item()

    if settings.entropy:  # Its gradient takes several passes over all the logits.
        loss = loss - settings.entropy * output.entropies
    if kl.loss_coef:
        assert mini_batch.scores.reference_logprobs_N is not None
        reference = in_pass(mini_batch.scores.reference_logprobs_N)
        per_token["kl/loss"] = kl_estimate(logprobs, reference, kl.loss_estimator)
        loss = loss + kl.loss_coef * per_token["kl/loss"]
    for name, values in per_token.items():
        seen.means.add(name, values.sum().item(), count=len(values))
    return (weights * loss).sum()


def _value_loss(
    learner: Learner,
    mini_batch: _MiniBatch,
    micro: MicroBatch,
    output: PolicyOutput,
    seen: _Measured,
) -> Tensor:
    """One pass's share of the critic's loss."""
    values = learner.passes.run_critic(micro, output)
    old_values = values.new_tensor(mini_batch.scores.values_N[micro.tokens])
    returns = values.new_tensor(mini_batch.estimates.returns_N[micro.tokens])
    weights = values.new_tensor(mini_batch.weights_N[micro.tokens]) * (not micro.is_filler)
    errors = losses.value_loss(values, old_values, returns, learner.settings.loss.value_clip)
    loss = (weights * errors).sum()
    seen.sums["value/loss"] = loss.item()
    return loss
