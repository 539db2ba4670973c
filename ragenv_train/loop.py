"""The training loop."""

import itertools
import logging

from ragenv.errors import RunError
from ragenv_train.config.settings import RunSettings
from ragenv_train.console import summary
from ragenv_train.interrupts import Interrupts
from ragenv_train.run import Run, prepare
from ragenv_train.runs.folder import RunFolder
from ragenv_train.trainer import Trainer
from ragenv_train.workers import WorkerLost

logger = logging.getLogger(__name__)


def train(settings: RunSettings) -> str:
    """Start or continue the run, as far as its exported model, and return the closing summary."""
    with RunFolder(settings.out) as folder:
        for restarts in itertools.count():
            try:
                return _attempt(settings, folder)
            except WorkerLost as loss:
                if restarts == settings.cluster.max_restarts:
                    raise RunError(f"{loss} The run was restarted {restarts} times.") from loss
                logger.warning("%s Going back to the last checkpoint.", loss)
    raise AssertionError


def _attempt(settings: RunSettings, folder: RunFolder) -> str:
    settings, checkpoint = prepare(settings, folder)
    if checkpoint and folder.exported_step() == checkpoint.state.step >= settings.steps:
        done = (
            f"This run has finished, at step {checkpoint.state.step}. A larger --steps extends it."
        )
        return f"{done}\n{summary(folder.path, folder.metrics())}"
    with (
        Trainer(settings) as trainer,
        Interrupts() as interrupts,
        Run(settings, folder, trainer) as run,
    ):
        run.resume(checkpoint) if checkpoint else run.start()
        try:
            for step in range(run.step + 1, settings.steps + 1):
                episodes = run.collect(step)
                with interrupts.held():
                    run.learn(step, episodes)
                    run.validate_if_due()
                    run.record()
                    run.save_if_due()
        except KeyboardInterrupt:
            if not interrupts.forced:
                run.save()
                logger.warning("Saved step %d. The same command goes on from there.", run.step)
            raise SystemExit(128 + (interrupts.received or 2)) from None
        run.save()
        run.export()
    return summary(folder.path, folder.metrics(), run.held_out)
