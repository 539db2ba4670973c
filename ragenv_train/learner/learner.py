"""One PPO or GRPO update from a batch.

Losses are sums over tokens divided by the mini-batch's token count, so how a mini-batch is cut into
passes never changes its gradient. Three log-probs are kept apart: the sampler's, the pre-update
policy's (the ratio's denominator) and the current policy's.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ragenv.rollout.rewards import members_by_group
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.losses import policy_loss, value_loss
from ragenv_train.config.settings import (
    ActorSettings,
    CriticSettings,
    LossSettings,
    UpdateSettings,
)
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.critic import Critic
from ragenv_train.learner.optimizer import Optimizer
from ragenv_train.learner.packing import Indices, MicroBatch, pack
from ragenv_train.learner.scoring import score_tokens
from ragenv_train.models.policy import Policy

logger = logging.getLogger(__name__)

Estimate = Callable[[Batch, Floats], tuple[Floats, Floats]]
"""(batch, values [N]) -> advantages [N] and returns [N]."""


class _Scores(NamedTuple):
    """The policy's pass over a micro-batch, per token."""

    logprobs: Tensor
    entropies: Tensor
    states: Tensor  # Detached: a shared value head reads the policy, and does not steer it.


class _Step:
    """What the passes of one update share."""

    def __init__(self, batch: Batch, temperature: float) -> None:
        self.batch, self.temperature = batch, temperature
        self.old_logprobs_N, self.old_values_N = np.zeros((2, len(batch)))
        self.advantages_N, self.returns_N = np.zeros((2, len(batch)))
        self.totals: defaultdict[str, float] = defaultdict(float)


class Learner:
    def __init__(
        self,
        policy: Policy,
        actor: ActorSettings,
        critic: CriticSettings | None,
        loss: LossSettings,
        update: UpdateSettings,
    ) -> None:
        self.policy, self._loss, self._update = policy, loss, update
        self.critic = Critic(policy, critic.backbone == "own") if critic else None
        policy.freeze(actor.freeze_embeddings, actor.frozen_layers)
        self.optimizers = {"policy": Optimizer(policy, actor)}
        if critic and self.critic:
            self.optimizers["value"] = Optimizer(self.critic, critic)

    @torch.no_grad()
    def logprobs(self, batch: Batch, temperature: float) -> Floats:
        """The policy's log-prob of each trained token [N]."""
        logprobs_N = np.zeros(len(batch))
        for micro in self._pack(batch, np.arange(len(batch))):
            logprobs_N[micro.tokens] = _array(self._score(batch, micro, temperature).logprobs)
        return logprobs_N

    def update(
        self,
        batch: Batch,
        estimate: Estimate,
        temperature: float,
        rng: np.random.Generator,
        lr_scale: float = 1.0,
    ) -> dict[str, float]:
        """Train on `batch`, and return the step's metrics. An empty batch changes nothing."""
        if not len(batch):
            return {"learner/trained_tokens": 0}
        mini_batches = [
            self._pack(batch, tokens)
            for _ in range(self._update.epochs)
            for tokens in self._mini_batches(batch, rng)
        ]
        step = _Step(batch, temperature)
        held = self._look_ahead(step, mini_batches)
        step.advantages_N, step.returns_N = estimate(batch, step.old_values_N)
        norms = defaultdict(list)
        for number, micros in enumerate(mini_batches):
            count = sum(len(micro.tokens) for micro in micros)
            for micro in micros:
                scores = held.pop() if held else self._score(batch, micro, temperature)
                if number == 0:
                    step.old_logprobs_N[micro.tokens] = _array(scores.logprobs)
                (self._policy_loss(step, micro, scores) / count).backward()
                if self.critic:
                    (self._value_loss(step, micro, scores) / count).backward()
            for name, optimizer in self.optimizers.items():
                norms[name].append(optimizer.step(lr_scale))
        packed = sum(micro.size for micros in mini_batches for micro in micros)
        return self._metrics(step, norms) | {"learner/packed_tokens": packed}

    def _look_ahead(self, step: _Step, mini_batches: list[list[MicroBatch]]) -> list[_Scores]:
        """Fill in the pre-update log-probs and values, running no pass that can be avoided.

        The first mini-batch's training passes give its log-probs. If the whole update is one pass,
        that pass is run now and returned, graph and all, to be trained on.
        """
        batch = step.batch
        shared_critic = self.critic is not None and self.critic.backbone is None
        single_pass = len(mini_batches) == len(mini_batches[0]) == 1
        later = len(batch) > sum(len(micro.tokens) for micro in mini_batches[0])
        if not (later or self.critic):
            return []
        for micro in mini_batches[0] if single_pass else self._pack(batch, np.arange(len(batch))):
            scores = None
            if later or shared_critic:
                with torch.set_grad_enabled(single_pass):
                    scores = self._score(batch, micro, step.temperature)
                step.old_logprobs_N[micro.tokens] = _array(scores.logprobs)
            if self.critic:
                with torch.no_grad():
                    step.old_values_N[micro.tokens] = _array(self._values(micro, scores))
        return [scores] if scores and single_pass else []

    def _mini_batches(self, batch: Batch, rng: np.random.Generator) -> list[Indices]:
        """Equal parts of the episodes. Groups are shuffled whole, to keep their prefixes shared."""
        groups = members_by_group(batch.groups_E)
        episodes = np.concatenate([groups[index] for index in rng.permutation(len(groups))])
        parts = math.ceil(len(episodes) / (self._update.mini_batch_episodes or len(episodes)))
        return [
            np.flatnonzero(np.isin(batch.episode_N, part))
            for part in np.array_split(episodes, parts)
        ]

    def _pack(self, batch: Batch, tokens: Indices) -> list[MicroBatch]:
        return pack(batch, tokens, self._update.micro_batch_tokens, self.policy.backbone.packed)

    def _score(self, batch: Batch, micro: MicroBatch, temperature: float) -> _Scores:
        hidden = self.policy.backbone(micro.branches)
        return _Scores(
            *score_tokens(self.policy, hidden, batch, micro, temperature), hidden.detach()
        )

    def _values(self, micro: MicroBatch, scores: _Scores | None) -> Tensor:
        assert self.critic is not None
        if self.critic.backbone is not None:
            hidden = self.critic.backbone(micro.branches)
        else:
            assert scores is not None
            hidden = scores.states
        values: Tensor = self.critic(hidden)
        return values.index_select(0, torch.from_numpy(micro.nodes).to(values.device))

    def _policy_loss(self, step: _Step, micro: MicroBatch, scores: _Scores) -> Tensor:
        settings, logprobs = self._loss, scores.logprobs
        old = logprobs.new_tensor(step.old_logprobs_N[micro.tokens])
        advantages = logprobs.new_tensor(step.advantages_N[micro.tokens])
        terms = policy_loss(
            logprobs, old, advantages, settings.clip_low, settings.clip_high, settings.dual_clip
        )
        step.totals["policy/loss"] += terms.loss_N.sum().item()
        step.totals["policy/entropy"] += scores.entropies.sum().item()
        step.totals["policy/clipped"] += terms.clipped_N.sum().item()
        step.totals["policy/dual_clipped"] += terms.dual_clipped_N.sum().item()
        return terms.loss_N.sum() - settings.entropy * scores.entropies.sum()

    def _value_loss(self, step: _Step, micro: MicroBatch, scores: _Scores) -> Tensor:
        values = self._values(micro, scores)
        old = values.new_tensor(step.old_values_N[micro.tokens])
        returns = values.new_tensor(step.returns_N[micro.tokens])
        loss = value_loss(values, old, returns, self._loss.value_clip).sum()
        step.totals["value/loss"] += loss.item()
        return loss

    def _metrics(self, step: _Step, norms: dict[str, list[float]]) -> dict[str, float]:
        batch = step.batch
        seen = len(batch) * self._update.epochs
        metrics = {name: total / seen for name, total in step.totals.items()}
        metrics |= {f"{name}/grad_norm": float(np.mean(each)) for name, each in norms.items()}
        skipped = sum(not math.isfinite(norm) for each in norms.values() for norm in each)
        if skipped:
            logger.warning("Skipped %d optimiser steps whose gradient was not finite.", skipped)
        if self.critic and (variance := step.returns_N.var()) > 1e-12:
            errors = step.returns_N - step.old_values_N
            metrics["value/explained_variance"] = float(1 - errors.var() / variance)
        return metrics | {
            "logprob_gap": logprob_gap(batch, step.old_logprobs_N),
            "learner/trained_tokens": len(batch),
            "learner/row_tokens": sum(map(len, batch.rows)) * self._update.epochs,
            "learner/skipped_steps": skipped,
        }


def logprob_gap(batch: Batch, logprobs_N: Floats) -> float:
    """The mean absolute difference from the sampler's log-probs, in nats per sampled token."""
    gaps = np.abs(logprobs_N - batch.sampler_logprobs_N)[batch.sampled_N]
    return float(gaps.sum() / max(len(gaps), 1))


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()
