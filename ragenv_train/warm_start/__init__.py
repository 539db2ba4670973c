"""Supervised training on won episodes, before reinforcement learning begins."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Protocol

import numpy as np

from ragenv.console.progress import progress_bar
from ragenv.rollout import Episode
from ragenv_train.config.settings import WarmStartSettings
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.imitation import replies_of
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.likelihood import accumulate_likelihood
from ragenv_train.learner.optimizer import Optimizer, learning_rate
from ragenv_train.sources.environments import Environments
from ragenv_train.warm_start.formats import Demonstrations
from ragenv_train.workers import Workers

logger = logging.getLogger(__name__)


class Progress(Protocol):
    """Keeps a warm start's progress across a stop."""

    losses: list[float]

    def restore(self) -> None:
        """Load the learner's state and `losses`, if an earlier try left them."""

    def updating(self) -> AbstractContextManager[None]:
        """Surrounds one update."""


def demonstrations(envs: Environments, settings: WarmStartSettings) -> list[Episode]:
    """The episodes of all the sources."""
    reader = Demonstrations(envs, settings.episodes)
    return [episode for source in settings.source for episode in reader.read(source)]


def warm_start(
    workers: Workers,
    episodes: Sequence[Episode],
    settings: WarmStartSettings,
    seed: int,
    progress: Progress,
) -> dict[str, float]:
    """Train the policy to imitate the episodes, and return the metrics."""
    batches_per_epoch = math.ceil(len(episodes) / settings.batch_episodes)
    updates = settings.epochs * batches_per_epoch
    tenth = max(1, updates // 10)
    workers.sleep_samplers()
    workers.run(_begin, settings)
    progress.restore()
    losses = progress.losses
    with progress_bar("Warm start", updates, "update", done=len(losses)) as bar:
        batches = _batches(episodes, batches_per_epoch, settings.epochs, seed)
        for update, batch in itertools.islice(enumerate(batches, start=1), len(losses), None):
            with progress.updating():
                losses.append(workers.run(_imitate, batch, settings, update, updates))
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            bar.update()
            if bar.disable and update % tenth == 0:
                logger.info("warm start %d/%d: loss %.3f", update, updates, losses[-1])
    workers.run(_finish)
    workers.publish(version=0)
    return {"episodes": len(episodes), "first_loss": losses[0], "loss": fmean(losses[-tenth:])}


def _batches(
    episodes: Sequence[Episode], per_epoch: int, epochs: int, seed: int
) -> Iterator[Batch]:
    rng = np.random.default_rng([seed, 0])
    for _ in range(epochs):
        for indices in np.array_split(rng.permutation(len(episodes)), per_epoch):
            yield replies_of([episodes[index] for index in indices])


def _begin(learner: Learner, settings: WarmStartSettings) -> None:
    learner.optimizers["warm_start"] = Optimizer(learner.networks.policy, settings)


def _imitate(
    learner: Learner, batch: Batch, settings: WarmStartSettings, update: int, updates: int
) -> float:
    """One supervised update, on an optimiser of its own. Returns the loss per token."""
    own_loss, _ = learner.passes.retry_if_out_of_memory(
        lambda: accumulate_likelihood(learner, batch)
    )
    learner.optimizers["warm_start"].step(learning_rate(update, updates, settings))
    return sum(learner.ranks.gather(own_loss))


def _finish(learner: Learner) -> None:
    del learner.optimizers["warm_start"]
    if learner.networks.reference:  # RL is to stay near what the warm start taught.
        learner.networks.reference.load_state_dict(learner.networks.policy.state_dict())
