"""The training loop. `run_steps` and `learn` are the whole algorithm, in the order that it runs."""

from collections.abc import Callable
from dataclasses import dataclass

from ragenv.rollout import ContextManager, Episode
from ragenv_train.algorithms.kl import KlController
from ragenv_train.learner.estimate import EstimateSettings, estimate, with_advantages
from ragenv_train.learner.imitation import Imitation
from ragenv_train.learner.optimise import optimise
from ragenv_train.learner.score import score
from ragenv_train.learner.select import SelectSettings, select
from ragenv_train.run_folder.recorder import Learned, Recorder
from ragenv_train.run_folder.saver import Saver
from ragenv_train.sources import Source
from ragenv_train.workers import Workers

ShouldStop = Callable[[int, dict[str, float], list[Episode]], bool]
"""Is given a finished step's number, metrics and episodes, and says whether the run ends there."""


@dataclass(frozen=True)
class Trainer:
    """The parts that a step uses."""

    workers: Workers
    """The learner, which holds the weights, and the samplers, which write the replies."""
    source: Source
    """Gives the training episodes."""
    validation: Source
    """Gives the held-out episodes."""
    context: ContextManager
    """Turns episodes into rows of tokens with their rewards."""
    kl: KlController
    imitation: Imitation
    select_settings: SelectSettings
    estimate_settings: EstimateSettings


def run_steps(trainer: Trainer, recorder: Recorder, saver: Saver, should_stop: ShouldStop) -> None:
    for step in recorder.remaining_steps():
        # Play: the policy plays a group of episodes on each of several tasks.
        with recorder.timed("sample"):
            episodes = trainer.workers.play(trainer.source, step)

        # Ctrl-C waits for this block, so that no checkpoint holds half a step.
        with saver.interrupts.deferred():
            with recorder.timed("learn"):
                learned = learn(trainer, step, episodes)
            recorder.add_training(step, episodes, learned)
            saver.finish_step()

        metrics = record(trainer, recorder, saver)
        if should_stop(step, metrics, episodes):
            break


def learn(trainer: Trainer, step: int, episodes: list[Episode]) -> Learned:
    """Update the policy, and any critic, on one step's episodes. Returns what is to be recorded."""
    workers = trainer.workers
    if not any(episode.trainable for episode in episodes):  # Each of them failed.
        return Learned({"learner/trained_tokens": 0}, episodes)

    # Select: filter the groups down to those with most to teach, and cut them into mini-batches.
    selection = select(episodes, trainer.context, step, trainer.select_settings)
    batch, mini_batches = selection.batch, selection.mini_batches
    imitated = trainer.imitation.batches(episodes, step, len(mini_batches))  # Usually none.

    # Score: before any weight changes, get each token's log-probs and the critic's value.
    workers.sleep_samplers()  # The learner needs their memory.
    scores = workers.run(score, batch, mini_batches, step)  # Each rank calls score(learner, ...).

    # Estimate: turn rewards and values into each token's advantage, and the critic's targets.
    estimates = estimate(selection, scores, trainer.kl.coef, step, trainer.estimate_settings)

    # Optimise: take one optimiser step per mini-batch, on the policy's loss and on the critic's.
    update_metrics = workers.run(optimise, batch, mini_batches, scores, estimates, step, imitated)
    trainer.kl.adapt(estimates.kl, len(selection.episodes))

    # Publish: hand the new weights to the samplers, and check that they arrived.
    workers.publish(version=step)

    metrics = selection.metrics | estimates.metrics | update_metrics
    return Learned(metrics, episodes=with_advantages(selection, estimates))


def record(trainer: Trainer, recorder: Recorder, saver: Saver) -> dict[str, float]:
    """Validate and save a finished step if that is due, and write its metrics."""
    if recorder.validation_is_due():
        validate(trainer, recorder)
        recorder.check_last_validation()
    with saver.interrupts.deferred():
        metrics = recorder.write_step()
        saver.save_if_due()
    return metrics


def validate(trainer: Trainer, recorder: Recorder, after_warm_start: bool = False) -> None:
    """Play the held-out tasks, which are the same each time."""
    with recorder.timed("validate"):
        episodes = trainer.workers.play(trainer.validation, recorder.step)
    trainer.workers.clear_caches()
    recorder.add_validation(episodes, after_warm_start)
