"""Supervised training on won episodes, before reinforcement learning begins."""

import itertools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from ragenv.console.progress import progress
from ragenv.rollout import Episode
from ragenv.splits import task_id
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.gradient import accumulate_likelihood
from ragenv_train.learner.imitation import replies_of
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.optimizer import Optimizer, learning_rate
from ragenv_train.learner.state import load_state
from ragenv_train.run_folder.checkpoints import Checkpoint, UnfinishedWarmStart
from ragenv_train.run_folder.saver import Saver
from ragenv_train.trainer import Trainer
from ragenv_train.warm_start.formats import Demonstrations

logger = logging.getLogger(__name__)


@progress("Collecting episodes")
def demonstrations(trainer: Trainer) -> list[Episode]:
    """The episodes of all that `warm_start.source` names."""
    settings = trainer.settings.warm_start
    reader = Demonstrations(trainer.envs, settings.episodes)
    return [episode for source in settings.source for episode in reader.read(source)]


@progress("Preparing")
def prepare(
    trainer: Trainer, episodes: Sequence[Episode], earlier: Checkpoint | None
) -> UnfinishedWarmStart:
    """Add the warm start's optimiser, and go on from `earlier` if that was the same warm start."""
    trainer.workers.sleep_samplers()
    trainer.workers.run(_add_optimizer)
    identity = _identity(trainer.settings, episodes)
    if earlier and (stopped := earlier.state.warm_start):
        if stopped.identity == identity:
            trainer.workers.run(load_state, earlier.path, earlier.state.base_fingerprint)
            logger.info("Going on with the warm start from update %d.", len(stopped.losses))
            return stopped
        logger.warning("The warm start has other settings or episodes now, so it begins anew.")
    return UnfinishedWarmStart(identity=identity)


def train(
    trainer: Trainer, episodes: Sequence[Episode], losses: list[float], saver: Saver
) -> dict[str, float]:
    """Train the policy to imitate the episodes, and return the metrics.

    `losses` has one entry for each update that has been made. The others are added to it.
    """
    workers, settings = trainer.workers, trainer.settings.warm_start
    batches_per_epoch = math.ceil(len(episodes) / settings.batch_episodes)
    updates = settings.epochs * batches_per_epoch
    tenth = max(1, updates // 10)

    def recent_loss() -> str:
        return f"loss {fmean(losses[-10:]):.3f}" if losses else ""

    with progress("Warm start", updates, "updates", len(losses), recent_loss) as updating:
        batches = _batches(episodes, batches_per_epoch, settings.epochs, trainer.settings.seed)
        for update, batch in itertools.islice(enumerate(batches, start=1), len(losses), None):
            with saver.interrupts.deferred():  # No checkpoint holds half an update.
                losses.append(workers.run(_imitate, batch, update, updates))
                saver.save_if_due()
            updating.advance()
        workers.run(_finish)
        workers.publish(version=0)
    return {"episodes": len(episodes), "first_loss": losses[0], "loss": fmean(losses[-tenth:])}


def _identity(settings: RunSettings, episodes: Sequence[Episode]) -> str:
    recipe = settings.model_dump_json(
        include={"seed", "model", "lora", "actor", "critic", "kl", "advantage", "warm_start"}
    )
    tokens = [
        [(each.prompt.ids, each.reply.ids) for each in episode.sampled] for episode in episodes
    ]
    prompts = (turn.prompt for episode in episodes for turn in episode.sampled)
    images = "".join(placed.image.id for prompt in prompts for placed in prompt.images)
    return task_id(recipe + json.dumps(tokens) + images)


def _batches(
    episodes: Sequence[Episode], per_epoch: int, epochs: int, seed: int
) -> Iterator[Batch]:
    rng = np.random.default_rng([seed, 0])
    for _ in range(epochs):
        for indices in np.array_split(rng.permutation(len(episodes)), per_epoch):
            yield replies_of([episodes[index] for index in indices])


def _add_optimizer(learner: Learner) -> None:
    settings = learner.settings.warm_start
    learner.optimizers["warm_start"] = Optimizer(learner.networks.policy, settings)


def _imitate(learner: Learner, batch: Batch, update: int, updates: int) -> float:
    """One supervised update, on an optimiser of its own. Returns the loss per token."""
    own_loss, _ = learner.passes.retry_if_out_of_memory(
        lambda: accumulate_likelihood(learner, batch)
    )
    optimizer = learner.optimizers["warm_start"]
    optimizer.step(learning_rate(update, updates, optimizer.settings))
    return sum(learner.ranks.gather(own_loss))


def _finish(learner: Learner) -> None:
    del learner.optimizers["warm_start"]
    if learner.networks.reference:  # RL is to stay near what the warm start taught.
        learner.networks.reference.load_state_dict(learner.networks.policy.state_dict())
