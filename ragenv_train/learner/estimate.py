"""Turns rewards and values into advantages and returns. It runs no network."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ragenv.rollout import Episode
from ragenv.user.metrics import collect_metrics
from ragenv_train.algorithms.advantages import Floats, Mask, relative_spreads, turn_starts
from ragenv_train.algorithms.aspo import aspo
from ragenv_train.algorithms.estimators import Experience, estimate_advantages, uses_critic
from ragenv_train.algorithms.kl import kl_estimate
from ragenv_train.config.algorithm import (
    AdvantageSettings,
    AspoSettings,
    DistillSettings,
    KlSettings,
)
from ragenv_train.learner.batch import Indices
from ragenv_train.learner.score import TokenScores
from ragenv_train.learner.select import Selection


@dataclass(frozen=True)
class EstimateSettings:
    advantage: AdvantageSettings
    aspo: AspoSettings
    kl: KlSettings
    distill: DistillSettings


@dataclass(frozen=True)
class Estimates:
    advantages_N: Floats
    returns_N: Floats
    """What the critic is trained towards."""
    has_target_N: Mask
    """The tokens on which the critic is trained."""
    kl: float | None
    """The KL from the reference that was taken off the rewards, as a mean per token."""
    metrics: dict[str, float]

    def with_target(self, tokens: Indices) -> Indices:
        return tokens[self.has_target_N[tokens]]


def estimate(
    selection: Selection, scores: TokenScores, kl_coef: float, step: int, settings: EstimateSettings
) -> Estimates:
    batch = selection.batch
    metrics, kl, kl_rewards_N = {}, None, None
    if settings.kl.reward_coef:
        logprobs = torch.from_numpy(scores.logprobs_N.copy())
        reference = torch.tensor(scores.reference_logprobs_N)
        kl_N = kl_estimate(logprobs, reference, settings.kl.reward_estimator).numpy()
        kl_rewards_N = -kl_coef * kl_N * batch.sampled_N
        kl_E = batch.by_episode(kl_N).sum(axis=1) / batch.mask_ET.sum(axis=1)
        kl = float(kl_E.mean())
        metrics = {"kl/reward": kl, "kl/coef": kl_coef}

    experience = _experience(selection, scores, kl_rewards_N, step)
    with collect_metrics() as logged:
        advantages_ET, returns_ET = estimate_advantages(experience, settings.advantage)
    if settings.aspo.enabled:
        advantages_ET = aspo(
            advantages_ET,
            batch.mask_ET,
            experience.groups_E,
            selection.first_calls,
            settings.aspo.delta,
            settings.aspo.k,
        )
    if settings.advantage.weigh_by_spread:
        assert experience.scores_E is not None
        weights_E = relative_spreads(experience.scores_E, experience.groups_E)
        advantages_ET = advantages_ET * weights_E[:, None]
    advantages_N = batch.by_token(advantages_ET) * selection.scale

    if scores.teacher_logprobs_N is not None:
        log_ratio_N = (batch.sampler_logprobs_N - scores.teacher_logprobs_N) * batch.sampled_N
        advantages_N -= settings.distill.coef * log_ratio_N
        metrics["distill/kl"] = float(log_ratio_N[batch.sampled_N].mean())

    returns_N = batch.by_token(returns_ET)
    has_target_N = np.ones(len(batch), dtype=bool)
    if settings.advantage.estimator == "turn_gae":
        starts_ET = turn_starts(batch.mask_ET, experience.turn_ends_ET)
        has_target_N = (batch.by_token(starts_ET.astype(float)) > 0) & batch.sampled_N
    if uses_critic(settings.advantage.estimator):
        metrics |= _explained_variance(returns_N[has_target_N], scores.values_N[has_target_N])
    metrics |= logged.result(prefix="custom/")
    return Estimates(advantages_N, returns_N, has_target_N, kl, metrics)


def with_advantages(selection: Selection, estimates: Estimates) -> Iterator[Episode]:
    """The selected episodes, with each sampled token's advantage written into its turn."""
    values = iter(estimates.advantages_N[selection.batch.sampled_N].round(4).tolist())
    for episode in selection.episodes:
        turns = tuple(
            dataclasses.replace(turn, advantages=tuple(next(values) for _ in turn.reply.ids))
            for turn in episode.turns
        )
        yield dataclasses.replace(episode, turns=turns)


def _experience(
    selection: Selection, scores: TokenScores, kl_rewards_N: Floats | None, step: int
) -> Experience:
    """Estimators see only sampled tokens, so observations neither discount nor add to a return."""
    batch, episodes = selection.batch, selection.episodes
    reference_N = scores.reference_logprobs_N
    rewards_N = batch.rewards_N if kl_rewards_N is None else batch.rewards_N + kl_rewards_N
    return Experience(
        rewards_ET=batch.by_episode(rewards_N),
        values_ET=batch.by_episode(scores.values_N),
        mask_ET=batch.mask_ET.copy(),
        turn_ends_ET=batch.by_episode(batch.turn_ends_N.astype(float)) > 0,
        groups_E=[episode.group for episode in episodes],
        states=[(each.group, turn.observation) for each in episodes for turn in each.turns],
        scores_E=np.array([episode.score for episode in episodes], dtype=float),
        logprobs_ET=batch.by_episode(batch.sampler_logprobs_N),
        reference_logprobs_ET=None if reference_N is None else batch.by_episode(reference_N),
        step=step,
        episodes=episodes,
        kl_rewards_ET=None if kl_rewards_N is None else batch.by_episode(kl_rewards_N),
    )


def _explained_variance(returns: Floats, values: Floats) -> dict[str, float]:
    """The metric, or nothing if the returns do not vary."""
    if len(returns) < 2 or not (np.isfinite(returns).all() and returns.var() > 1e-12):
        return {}
    return {"value/explained_variance": float(1 - (returns - values).var() / returns.var())}
