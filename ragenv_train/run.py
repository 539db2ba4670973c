"""One run from end to end: build its parts, start or resume it, run the loop, and export."""

import contextlib
import logging
from collections.abc import Iterator

from ragenv.authoring.references import report_references
from ragenv.errors import RunError, UsageError
from ragenv.evaluation.evaluate import going_on_without_baselines
from ragenv.rollout import Episode
from ragenv.splits import task_id
from ragenv_train import loop
from ragenv_train.algorithms.kl import KlController
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.estimate import EstimateSettings
from ragenv_train.learner.imitation import Imitation
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.networks import check_teacher
from ragenv_train.learner.select import SelectSettings
from ragenv_train.plan.automatic import count_steps, fill_in
from ragenv_train.plan.card import fit_to_card
from ragenv_train.plan.memory import load_configs
from ragenv_train.run_folder.console import summary
from ragenv_train.run_folder.folder import RunFolder
from ragenv_train.run_folder.inputs import Inputs
from ragenv_train.run_folder.interrupts import restoring_hooks
from ragenv_train.run_folder.recorder import Recorder
from ragenv_train.run_folder.resuming import check_changes, find_checkpoint
from ragenv_train.run_folder.saver import Saver
from ragenv_train.run_folder.warm_progress import WarmProgress
from ragenv_train.sources.build import training_source, validation_source
from ragenv_train.sources.environments import Environments, EnvironmentSettings
from ragenv_train.warm_start import demonstrations, warm_start
from ragenv_train.workers import Workers, start_backend
from ragenv_train.workers.backend import WorkerLost

logger = logging.getLogger(__name__)


def run(settings: RunSettings, folder: RunFolder, should_stop: loop.ShouldStop) -> str:
    """Start or continue the run in `folder`, as far as its exported model. Returns its summary."""
    restarts = 0
    while True:
        try:
            with restoring_hooks():
                return _attempt(settings, folder, should_stop)
        except WorkerLost as loss:
            if restarts == settings.cluster.max_restarts:
                raise RunError(f"{loss} The run was restarted {restarts} times.") from loss
            logger.warning("%s Going back to the last checkpoint.", loss)
            restarts += 1


@contextlib.contextmanager
def open_trainer(settings: RunSettings) -> Iterator[tuple[loop.Trainer, Environments]]:
    """Make the environments, load the models and start the workers, and close them afterwards."""
    with (
        Environments(settings.part(EnvironmentSettings)) as envs,
        Workers(
            start_backend(settings), settings.model, settings.sampler, settings.update
        ) as workers,
    ):
        distribute = workers.backend.distribute
        trainer = loop.Trainer(
            workers=workers,
            source=training_source(settings, envs, distribute(envs.training)),
            validation=validation_source(settings, envs, distribute(envs.validation)),
            context=envs.context,
            kl=KlController(settings.kl),
            imitation=Imitation(settings.imitation, settings.seed),
            select_settings=settings.part(SelectSettings),
            estimate_settings=settings.part(EstimateSettings),
        )
        yield trainer, envs


def _attempt(settings: RunSettings, folder: RunFolder, should_stop: loop.ShouldStop) -> str:
    checkpoint = find_checkpoint(folder, settings.checkpoints.repo)
    earlier = checkpoint.settings() if checkpoint else None
    settings = count_steps(fill_in(settings, earlier))
    logger.info("%s", settings.headline)
    if settings.model.device == "cuda":
        load_configs(settings)
    settings = fit_to_card(settings, earlier)
    inputs = Inputs.of(settings)
    if checkpoint:
        check_changes(checkpoint, settings, inputs)
    if checkpoint and folder.exported_step() == checkpoint.state.step >= settings.steps:
        logger.warning("Nothing was trained. To start a new run, give another --out.")
        done = f"This run has finished, at step {checkpoint.state.step}."
        return f"{done} A larger --steps extends it.\n{summary(folder.path, settings)}"

    check_teacher(settings.model, settings.distill)
    with (
        open_trainer(settings) as (trainer, envs),
        Recorder(settings, folder, envs) as recorder,
    ):
        report_references(envs.training.manager.pools)
        inputs.validation_tasks = task_id(" ".join(envs.held_out.validation))
        saver = Saver(
            settings,
            recorder,
            trainer.workers,
            trainer.source,
            trainer.kl,
            trainer.imitation,
            inputs,
        )
        if checkpoint:
            saver.resume(checkpoint)
        else:
            _step_zero(settings, trainer, envs, recorder, saver)
        first_step = recorder.step
        with saver.saving_if_stopped():
            if not recorder.is_recorded:
                loop.record(trainer, recorder, saver)
            loop.run_steps(trainer, recorder, saver, should_stop)
            if recorder.step > first_step and not recorder.validation:
                loop.validate(trainer, recorder)  # The run was stopped before its last step.
                recorder.rewrite_step()
                saver.save(again=True)
            saver.save()
        recorder.write_report()
        saver.export("model")
    return summary(folder.path, settings, recorder.validation)


def _step_zero(
    settings: RunSettings,
    trainer: loop.Trainer,
    envs: Environments,
    recorder: Recorder,
    saver: Saver,
) -> None:
    """What comes before reinforcement learning: a first validation, and the warm start.

    The folder is written to only once these have worked, so a mistake leaves nothing behind.
    """
    if settings.val.before_training:
        loop.validate(trainer, recorder)
        recorder.add({"logprob_gap": _logprob_gap(settings, trainer, recorder.validation)})
    if not settings.warm_start.source:
        _record_step_zero(settings, envs, recorder, saver)
        return
    with recorder.timed("warm_start"):
        episodes = demonstrations(envs, settings.warm_start)
    workers = trainer.workers
    progress = WarmProgress(settings, episodes, recorder.folder, workers, saver.interrupts)
    with progress.saving_if_stopped():
        with recorder.timed("warm_start"):
            metrics = warm_start(workers, episodes, settings.warm_start, settings.seed, progress)
        recorder.add_seen(episodes)
        recorder.add(metrics, prefix="warm_start/")
        loop.validate(trainer, recorder, after_warm_start=True)
        _record_step_zero(settings, envs, recorder, saver)
        saver.export("warm_model")
        saver.save()


def _record_step_zero(
    settings: RunSettings, envs: Environments, recorder: Recorder, saver: Saver
) -> None:
    saver.begin()
    if settings.val.baselines:
        with going_on_without_baselines(settings):
            recorder.folder.save_baselines(envs.baselines())
    recorder.write_step()


def _logprob_gap(settings: RunSettings, trainer: loop.Trainer, episodes: list[Episode]) -> float:
    """How far the learner is from the sampler, on the first group of a validation."""
    trainable = [episode for episode in episodes if episode.trainable]
    if not trainable:
        if error := next((episode.error for episode in episodes if episode.error), None):
            raise RunError(f"Every episode failed in its environment: {error}")
        raise UsageError(f"No first prompt fits in context.max_tokens={settings.longest_context}.")
    first_group = [episode for episode in trainable if episode.group == trainable[0].group]
    batch = Batch(trainer.context.rows(first_group))
    return batch.logprob_gap(trainer.workers.run(Learner.logprobs, batch, settings.val.sampling))
