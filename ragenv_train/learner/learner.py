"""One rank's models and optimisers, and all that is asked of them. Every rank gets every call."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ragenv.rollout import Sampling
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.aspo import aspo
from ragenv_train.algorithms.estimators import estimate
from ragenv_train.config.algorithm import AdvantageSettings, AspoSettings
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.networks import Networks
from ragenv_train.learner.optimizer import Optimizer, learning_rate
from ragenv_train.learner.passes import Passes
from ragenv_train.learner.ranks import Ranks
from ragenv_train.learner.update import Recipe, Update


class Updated(NamedTuple):
    metrics: dict[str, float]
    advantages_N: Floats


class Learner:
    def __init__(self, networks: Networks, settings: RunSettings, ranks: Ranks) -> None:
        self.networks, self.ranks = networks, ranks
        self._seed, self._warm_start = settings.seed, settings.warm_start
        self.passes = Passes(networks, ranks, settings.update.micro_batch_tokens)
        advantages = functools.partial(_advantages, settings.advantage, settings.aspo)
        self.recipe = Recipe(
            settings.train.sampling, settings.loss, settings.update, settings.kl, advantages
        )
        self.optimizers = {"policy": Optimizer(networks.policy, settings.actor)}
        if networks.critic:
            self.optimizers["value"] = Optimizer(networks.critic, settings.critic)
        self._imitator: Optimizer | None = None
        self._offloaded = False

    def logprobs(self, batch: Batch, sampling: Sampling) -> Floats:
        return self.passes.logprobs(batch, sampling)

    def update(self, batch: Batch, step: int, steps: int, kl_coef: float) -> Updated:
        """Train on `batch` at `step` of `steps`. An empty batch changes nothing."""
        if not len(batch):
            return Updated({"learner/trained_tokens": 0}, np.zeros(0))
        lrs = {name: learning_rate(step, steps, o.settings) for name, o in self.optimizers.items()}
        if "value" in lrs and step <= self.recipe.update.critic_warmup:
            del lrs["policy"]
        update = Update(self.passes, self.recipe, batch, kl_coef)
        metrics = update.run(self.optimizers, lrs, np.random.default_rng([self._seed, step]))
        return Updated(metrics | {"policy/lr": lrs.get("policy", 0.0)}, update.advantages_N)

    def imitate(self, batch: Batch, step: int, steps: int) -> float:
        """One supervised step, on an optimiser of its own. Returns the loss per token."""
        self._imitator = self._imitator or Optimizer(self.networks.policy, self._warm_start)

        def gradient() -> float:
            total = 0.0
            for micro in self.passes.plan(batch, np.arange(len(batch))):
                logprobs = self.passes.score(batch, micro, Sampling()).logprobs
                loss = -logprobs.sum() * micro.counts / len(batch)
                (loss * self.ranks.size).backward()
                total += loss.item()
            return total

        loss = self.ranks.sum(np.array([self.passes.fitting(gradient)]))
        self._imitator.step(learning_rate(step, steps, self._warm_start))
        if step == steps:
            self._imitator = None
            if self.networks.reference:  # RL is to stay near what the warm start taught.
                self.networks.reference.load_state_dict(self.networks.policy.state_dict())
        return float(loss[0])

    def move(self, offloaded: bool) -> None:
        """Take the weights and the optimisers' state to the host, or back to the device."""
        if offloaded == self._offloaded:
            return
        self._offloaded = offloaded
        device = torch.device("cpu") if offloaded else self.ranks.device
        for module in self.networks.named().values():
            module.to(device)
        for optimizer in self.optimizers.values():
            for state in optimizer.adamw.state.values():
                state.update({name: value.to(device) for name, value in state.items()})


def _advantages(
    settings: AdvantageSettings,
    shift: AspoSettings,
    batch: Batch,
    rewards_N: Floats,
    values_N: Floats,
) -> tuple[Floats, Floats]:
    experience = batch.experience(rewards_N, values_N)
    advantages_ET, returns_ET = estimate(experience, settings)
    if shift.enabled:
        calls = [about.first_call for about in batch.about_E]
        advantages_ET = aspo(
            advantages_ET, batch.mask_ET, experience.groups_E, calls, shift.delta, shift.k
        )
    return batch.by_token(advantages_ET), batch.by_token(returns_ET)
