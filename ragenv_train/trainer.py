"""The named steps of a training run, and the parts that carry them out."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any, NamedTuple, Self, TypeVar

from ragenv.errors import UsageError
from ragenv.rollout import Ending, Episode
from ragenv_train.algorithms.kl import adapted
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import About, Batch
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.probe import probe
from ragenv_train.learner.update import logprob_gap
from ragenv_train.player import VALIDATION, Player
from ragenv_train.selection import Selection
from ragenv_train.sync_check import SyncCheck
from ragenv_train.workers import LocalWorkers, Workers

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Learned(NamedTuple):
    metrics: dict[str, float]
    examples: list[Episode]
    """`saved_groups` groups, with their advantages."""


class Trainer:
    """Synchronous training is this with `sampler.staleness=0`: nothing is then played ahead."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self.kl_coef = settings.kl.reward_coef
        self._check = SyncCheck(settings.model)
        self._ahead: dict[int, asyncio.Task[list[Episode]]] = {}
        self._version, self._published = 0, False
        with ExitStack() as stack:
            self.player = Player(settings)
            stack.callback(self.player.close)
            if settings.uses_ray:
                from ragenv_train.cluster import RayWorkers
            self.workers: Workers = (RayWorkers if settings.uses_ray else LocalWorkers)(
                settings, self.player
            )
            stack.callback(self.workers.close)
            self._loop = stack.enter_context(asyncio.Runner()).get_loop()
            self._exit = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """`function(learner, *args)`, on every rank."""
        if self._published and self._settings.update.offload:  # Both would not fit on the GPU.
            self._wait(self.workers.rest())
            self._published = False
        return self._wait(self.workers.run(function, *args))

    def change(self, version: int, function: Callable[..., T], *args: Any) -> T:
        """`run` something that changes the weights. The samplers follow before they are next used."""
        if self._published and not self._settings.sampler.staleness:
            self._wait(self.workers.rest())
        self._version, self._published = version, False
        return self.run(function, *args)

    def publish(self) -> None:
        if not self._published:
            expected = self.run(probe) if self.workers.copies else None
            self._wait(self.workers.publish(self._version))
            if expected is not None:
                self._wait(self._check(self.workers.copies, expected))
            self._published = True

    def collect(self, step: int) -> list[Episode]:
        """The training episodes of `step`, which counts from 1. Later ones may start meanwhile."""
        self.publish()
        last = max(step, min(step + self._settings.sampler.staleness, self._settings.steps))
        for coming in range(step, last + 1):
            if coming not in self._ahead:
                self._ahead[coming] = self._loop.create_task(self.workers.play(coming - 1))
        return self._checked(self._wait(self._ahead.pop(step)))

    def validate(self) -> list[Episode]:
        self.publish()
        return self._checked(self._wait(self.workers.play(VALIDATION)))

    def learn(self, step: int, episodes: Sequence[Episode]) -> Learned:
        """Filter the groups, update on those that stay, and hand the samplers the new weights."""
        settings = self._settings
        if not any(episode.trainable for episode in episodes):
            return Learned({"learner/trained_tokens": 0}, list(episodes[: settings.saved_groups]))
        selection = Selection(episodes, self.player.context, settings)
        updated = self.change(
            step, Learner.update, selection.batch, step, settings.steps, self.kl_coef
        )
        self.publish()
        metrics = updated.metrics | selection.metrics
        if settings.kl.target:
            measured = (metrics["kl/reward"], settings.kl.target, len(selection.episodes))
            self.kl_coef = adapted(self.kl_coef, *measured, settings.kl.horizon)
        if settings.sampler.staleness:
            lags = [step - 1 - turn.reply.version for e in selection.episodes for turn in e.turns]
            metrics |= {"staleness/mean": fmean(lags), "staleness/max": max(lags)}
        return Learned(
            metrics, selection.with_advantages(updated.advantages_N, settings.saved_groups)
        )

    def validation_gap(self, episodes: Sequence[Episode]) -> float:
        """The log-prob gap on the first validation group."""
        trainable = [episode for episode in episodes if episode.trainable]
        first = [episode for episode in trainable if episode.group == trainable[0].group]
        batch = Batch(self.player.context.rows(first), [About(0)] * len(first))
        return logprob_gap(batch, self.run(Learner.logprobs, batch, self._settings.val.sampling))

    def _wait(self, work: Awaitable[T]) -> T:
        try:
            return self._loop.run_until_complete(work)
        except KeyboardInterrupt:  # No episode may play on while the run is saved.
            self._ahead.clear()
            while tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(tasks))
            raise

    def _checked(self, episodes: list[Episode]) -> list[Episode]:
        if failed := [episode for episode in episodes if episode.ending is Ending.ERROR]:
            logger.warning("%d episodes failed and are left out: %s", len(failed), failed[0].error)
        elif not any(episode.trainable for episode in episodes):
            limit = self._settings.context.max_tokens
            raise UsageError(f"No first prompt fits in context.max_tokens={limit}.")
        return episodes
