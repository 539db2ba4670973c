"""One reinforcement-learning update from a batch.

Each token's weight in the loss is fixed for its whole mini-batch, so how that is cut into passes, or
spread over ranks, never changes its gradient. Three log-probs are kept apart: the sampler's, the
pre-update policy's (the ratio's denominator) and the current policy's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ragenv.rollout import Sampling
from ragenv.rollout.rewards import members_by_group
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.kl import kl_estimate
from ragenv_train.algorithms.losses import (
    importance_weights,
    policy_loss,
    token_weights,
    value_loss,
)
from ragenv_train.config.algorithm import KlSettings, LossSettings, UpdateSettings
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.optimizer import Optimizer
from ragenv_train.learner.packing import Indices, MicroBatch
from ragenv_train.learner.passes import Passes, Scores

Estimate = Callable[[Batch, Floats, Floats], tuple[Floats, Floats]]
"""(batch, rewards [N], values [N]) -> advantages [N] and returns [N]."""

_Totals = defaultdict[str, float]

_PER_TOKEN = ("policy/entropy", "policy/clipped", "policy/dual_clipped", "kl/loss")
_PER_STEP = ("policy/loss", "value/loss")


@dataclass(frozen=True)
class Recipe:
    sampling: Sampling
    loss: LossSettings
    update: UpdateSettings
    kl: KlSettings
    estimate: Estimate


class Update:
    def __init__(self, passes: Passes, recipe: Recipe, batch: Batch, kl_coef: float) -> None:
        self._passes, self._recipe, self._batch, self._kl_coef = passes, recipe, batch, kl_coef
        self._critic, self._ranks = passes.networks.critic, passes.ranks
        self.old_logprobs_N, self.old_values_N, self._reference_N = np.zeros((3, len(batch)))
        self.advantages_N, self._returns_N, self._weights_N = np.zeros((3, len(batch)))
        self._held: list[tuple[MicroBatch, Scores | None]] = []
        self._totals: _Totals = defaultdict(float)
        self._metrics: dict[str, float] = {}

    def run(
        self,
        optimizers: Mapping[str, Optimizer],
        lrs: Mapping[str, float],
        rng: np.random.Generator,
    ) -> dict[str, float]:
        """Step the optimisers that `lrs` names, once per mini-batch, and return the metrics."""
        self._trains_policy = "policy" in lrs
        parts = [
            part for _ in range(self._recipe.update.epochs) for part in self._mini_batches(rng)
        ]
        self._passes.fitting(lambda: self._look_ahead(parts))
        self._estimate()
        norms: dict[str, list[float]] = {name: [] for name in lrs}
        for number, tokens in enumerate(parts):
            logprobs_N, totals = self._passes.fitting(partial(self._gradient, tokens, number == 0))
            for name, total in totals.items():
                self._totals[name] += total
            if number == 0:
                self.old_logprobs_N[tokens] = self._ranks.sum(logprobs_N)[tokens]
            for name, lr in lrs.items():
                norms[name].append(optimizers[name].step(lr))
        self._metrics["logprob_gap"] = logprob_gap(self._batch, self.old_logprobs_N)
        return self._summary(parts, norms)

    def _mini_batches(self, rng: np.random.Generator) -> list[Indices]:
        """Equal parts of the episodes. Groups are shuffled whole, to keep their prefixes shared."""
        about = self._batch.about_E
        groups = members_by_group([each.group for each in about])
        order = [
            n for index in rng.permutation(len(groups)) for n in groups[index] if about[n].has_loss
        ]
        if not order:
            return []
        count = math.ceil(len(order) / (self._recipe.update.mini_batch_episodes or len(order)))
        owners = self._batch.episode_N
        return [np.flatnonzero(np.isin(owners, part)) for part in np.array_split(order, count)]

    def _look_ahead(self, parts: list[Indices]) -> None:
        """Fill in the pre-update log-probs and values, running no pass that can be avoided.

        The first mini-batch's training passes give its log-probs. If the whole update is one pass,
        that pass is run now and held, graph and all, to be trained on.
        """
        batch, passes, sampling = self._batch, self._passes, self._recipe.sampling
        self._held.clear()
        if self._recipe.kl.needs_reference:
            with passes.networks.as_reference() as reference:
                self._reference_N = passes.logprobs(batch, sampling, reference)
        covered = bool(parts) and len(parts[0]) == len(batch)
        shared_critic = self._critic is not None and self._critic.backbone is None
        wants_policy = not covered or shared_critic or bool(self._kl_coef)
        if not (wants_policy or self._critic):
            return
        micros = passes.plan(batch, np.arange(len(batch)))
        hold = covered and len(parts) == len(micros) == 1 and self._trains_policy
        both_2N = np.zeros((2, len(batch)))
        for micro in micros:
            scores = None
            if wants_policy:
                with torch.set_grad_enabled(hold):
                    scores = passes.score(batch, micro, sampling)
                micro.store(both_2N[0], scores.logprobs)
                self._held += [(micro, scores)] * hold
            if self._critic:
                with torch.no_grad():
                    micro.store(both_2N[1], passes.values(micro, scores))
        self.old_logprobs_N, self.old_values_N = self._ranks.sum(both_2N)

    def _estimate(self) -> None:
        batch, rewards_N = self._batch, self._batch.rewards_N
        if self._kl_coef:
            old, reference = map(torch.from_numpy, (self.old_logprobs_N, self._reference_N))
            kl_N = kl_estimate(old, reference, self._recipe.kl.reward_estimator).numpy()
            rewards_N = rewards_N - self._kl_coef * kl_N * batch.sampled_N
            per_episode = batch.by_episode(kl_N).sum(axis=1) / batch.mask_ET.sum(axis=1)
            self._metrics |= {"kl/reward": float(per_episode.mean()), "kl/coef": self._kl_coef}
        self.advantages_N, self._returns_N = self._recipe.estimate(
            batch, rewards_N, self.old_values_N
        )

    def _gradient(self, tokens: Indices, first: bool) -> tuple[Floats, _Totals]:
        """Accumulate a mini-batch's gradient. Gives this rank's log-probs, and its sums."""
        batch, loss = self._batch, self._recipe.loss
        longest = loss.norm_length or int(np.bincount(batch.episode_N).max())
        self._weights_N[tokens] = token_weights(batch.episode_N[tokens], loss.aggregation, longest)
        held, self._held = self._held, []
        logprobs_N = np.zeros(len(batch))
        totals: _Totals = defaultdict(float)
        for micro, scores in held or [(each, None) for each in self._passes.plan(batch, tokens)]:
            with torch.set_grad_enabled(self._trains_policy):
                scores = scores or self._passes.score(batch, micro, self._recipe.sampling)
                micro.store(logprobs_N, scores.logprobs)
                policy = self._policy_loss(micro, scores, first, totals)
            # FSDP averages gradients over the ranks, and the weights already divide by all tokens.
            if self._trains_policy:
                (policy * self._ranks.size).backward()
            if self._critic:
                (self._value_loss(micro, scores, totals) * self._ranks.size).backward()
            totals["learner/packed_tokens"] += micro.size * micro.counts
        return logprobs_N, totals

    def _policy_loss(
        self, micro: MicroBatch, scores: Scores, first: bool, totals: _Totals
    ) -> Tensor:
        settings, logprobs = self._recipe.loss, scores.logprobs

        def part(values_N: Floats) -> Tensor:
            return logprobs.new_tensor(values_N[micro.tokens])

        old = logprobs.detach() if first else part(self.old_logprobs_N)
        clips = (settings.clip_low, settings.clip_high, settings.dual_clip)
        terms = policy_loss(logprobs, old, part(self.advantages_N), *clips)
        loss, weights = terms.loss_N, part(self._weights_N) * micro.counts
        if settings.importance_cap:
            ratios = importance_weights(
                old, part(self._batch.sampler_logprobs_N), settings.importance_cap
            )
            loss = loss * torch.where(part(self._batch.sampled_N.astype(float)) > 0, ratios, 1.0)
        kl = torch.zeros_like(logprobs)
        if self._recipe.kl.loss_coef:
            kl = kl_estimate(logprobs, part(self._reference_N), self._recipe.kl.loss_estimator)
        sums = (scores.entropies, terms.clipped_N, terms.dual_clipped_N, kl, weights * loss)
        numbers = torch.stack([each.detach().sum().float() for each in sums]).tolist()
        for name, number in zip((*_PER_TOKEN, "policy/loss"), numbers, strict=True):
            totals[name] += number * micro.counts
        if settings.entropy:  # Its gradient takes several passes over all the logits.
            loss = loss - settings.entropy * scores.entropies
        return (weights * (loss + self._recipe.kl.loss_coef * kl)).sum()

    def _value_loss(self, micro: MicroBatch, scores: Scores, totals: _Totals) -> Tensor:
        values = self._passes.values(micro, scores)
        old, returns, weights = (
            values.new_tensor(each[micro.tokens])
            for each in (self.old_values_N, self._returns_N, self._weights_N * micro.counts)
        )
        loss = (weights * value_loss(values, old, returns, self._recipe.loss.value_clip)).sum()
        totals["value/loss"] += loss.item()
        return loss

    def _summary(self, parts: list[Indices], norms: Mapping[str, list[float]]) -> dict[str, float]:
        batch, seen = self._batch, sum(map(len, parts))
        metrics = self._metrics | {"learner/trained_tokens": seen // self._recipe.update.epochs}
        if not parts:
            return metrics
        names = (*_PER_TOKEN, *_PER_STEP, "learner/packed_tokens")
        totals = self._ranks.sum(np.array([self._totals[name] for name in names], dtype=float))
        for name, total in zip(names, totals.tolist(), strict=True):
            metrics[name] = total / (
                seen if name in _PER_TOKEN else len(parts) if name in _PER_STEP else 1
            )
        if not self._recipe.kl.loss_coef:
            del metrics["kl/loss"]
        if self._critic is None:
            del metrics["value/loss"]
        elif np.isfinite(self._returns_N).all() and (variance := self._returns_N.var()) > 1e-12:
            errors = self._returns_N - self.old_values_N
            metrics["value/explained_variance"] = float(1 - errors.var() / variance)
        metrics |= {f"{name}/grad_norm": float(np.mean(each)) for name, each in norms.items()}
        return metrics | {
            "learner/row_tokens": sum(map(len, batch.rows)) * self._recipe.update.epochs,
            "learner/skipped_steps": sum(
                not math.isfinite(n) for each in norms.values() for n in each
            ),
        }


def logprob_gap(batch: Batch, logprobs_N: Floats) -> float:
    """The mean absolute difference from the sampler's log-probs, in nats per sampled token."""
    gaps = np.abs(logprobs_N - batch.sampler_logprobs_N)[batch.sampled_N]
    return float(gaps.sum() / max(len(gaps), 1))
