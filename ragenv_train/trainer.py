"""The named steps of a training run, and the parts that carry them out."""

import asyncio
import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import numpy as np
import torch

from ragenv.errors import Outage, UsageError
from ragenv.rollout import ContextManager, Ending, EnvStateManager, Episode, play
from ragenv.rollout.rewards import members_by_group, spread
from ragenv_train.algorithms.advantages import Floats, gae, grpo, whiten
from ragenv_train.algorithms.filters import widest_groups
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.learner import Learner, logprob_gap
from ragenv_train.learner.optimizer import lr_scale
from ragenv_train.models.hardware import choose_device, choose_dtype
from ragenv_train.models.loading import context_limit, end_ids, load_model
from ragenv_train.models.policy import Policy
from ragenv_train.samplers.torch_sampler import TorchSampler

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        # Environments come first: their mistakes should not wait for a download.
        envs, turn, seed = settings.envs, settings.turn, settings.seed
        self._train = EnvStateManager(envs, settings.train, turn, split="train", seed=seed)
        self._val = EnvStateManager(envs, settings.val_stream, turn, split="val", seed=seed)
        device = choose_device(settings.model)
        model, self.tokenizer = load_model(settings.model.name, seed)
        limit = context_limit(model)
        if limit and settings.context.max_tokens > limit:
            raise UsageError(f"context.max_tokens is above the model's own limit of {limit}.")
        self.context = ContextManager(
            self.tokenizer, settings.context, settings.reward, end_ids=end_ids(model)
        )
        self.policy = Policy(model.to(device), getattr(torch, choose_dtype(settings.model)))
        critic = settings.critic if settings.advantage.estimator == "gae" else None
        self.learner = Learner(self.policy, settings.actor, critic, settings.loss, settings.update)
        self.sampler = TorchSampler(
            self.policy, self.tokenizer.decode, tokens_per_pass=settings.update.micro_batch_tokens
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._train.close()
        self._val.close()

    def collect(self, step: int) -> list[Episode]:
        """The training episodes of `step`, which counts from 1."""
        return self._play(self._train, step - 1, self._settings.train.temperature)

    def validate(self) -> list[Episode]:
        """The held-out episodes. Their random draws are the same each time, so results pair up."""
        return self._play(self._val, -1, self._settings.val.temperature)

    def learn(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        """Filter the groups, update on those that stay, and hand the sampler the new weights."""
        settings = self._settings
        trainable = [episode for episode in episodes if episode.trainable]
        groups = members_by_group([episode.group for episode in trainable])
        scores = [[trainable[index].score for index in members] for members in groups]
        kept = widest_groups(scores, settings.filter.kept(settings.train.groups))
        batch = self._batch(trainable, {index for group in kept for index in groups[group]})
        scale = lr_scale(step, settings.steps, settings.update)
        rng = np.random.default_rng([settings.seed, step])
        metrics = self.learner.update(batch, self._estimate, settings.train.temperature, rng, scale)
        self.sampler.update_weights()
        spreads = [spread(np.array(group)) for group in scores]
        return metrics | {
            "policy/lr": settings.actor.lr * scale,
            "filter/spread": fmean(spreads),
            "filter/kept_spread": fmean(spreads[group] for group in kept),
            "filter/no_signal": fmean(std == 0 for std in spreads),
        }

    def validation_gap(self, episodes: Sequence[Episode]) -> float:
        """The log-prob gap on the first validation group."""
        trainable = [episode for episode in episodes if episode.trainable]
        first = [episode for episode in trainable if episode.group == trainable[0].group]
        batch = self._batch(first, set(range(len(first))))
        return logprob_gap(batch, self.learner.logprobs(batch, self._settings.val.temperature))

    def _play(self, manager: EnvStateManager, step: int, temperature: float) -> list[Episode]:
        episodes = asyncio.run(
            play(manager, self.context, self.sampler, step=step, temperature=temperature)
        )
        self.sampler.drop_cache()  # The learner needs the memory.
        failed = [episode for episode in episodes if episode.ending is Ending.ERROR]
        if not any(episode.trainable for episode in episodes):
            if failed:
                raise Outage(f"Every episode failed in its environment: {failed[0].error}")
            raise UsageError(
                f"No first prompt fits in context.max_tokens={self._settings.context.max_tokens}."
            )
        if failed:
            logger.warning("%d episodes failed and are left out: %s", len(failed), failed[0].error)
        return episodes

    def _batch(self, episodes: Sequence[Episode], kept: set[int]) -> Batch:
        # Scores are normalised over all the episodes, and only then are some of them dropped.
        rows = [row for row in self.context.rows(episodes) if row.episode in kept]
        return Batch(rows, [episode.group for episode in episodes])

    def _estimate(self, batch: Batch, values_N: Floats) -> tuple[Floats, Floats]:
        settings, mask_ET = self._settings.advantage, batch.mask_ET
        rewards_ET = batch.by_episode(batch.rewards_N)
        if settings.estimator == "grpo":
            return grpo(rewards_ET, mask_ET, batch.groups_E)[mask_ET], values_N
        values_ET = batch.by_episode(values_N)
        advantages_ET, returns_ET = gae(
            rewards_ET, values_ET, mask_ET, settings.gamma, settings.lam
        )
        return whiten(advantages_ET, mask_ET)[mask_ET], returns_ET[mask_ET]
