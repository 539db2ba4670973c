"""Saves a run in progress to checkpoints, restores it from them, and exports its model."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ragenv.config.trained import note_as_own
from ragenv.errors import UsageError
from ragenv.files.runs import TASKS_CHANGED
from ragenv.rollout import read_episodes, write_episodes
from ragenv_train.algorithms.kl import KlController
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.imitation import Imitation
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.state import load_state, save_state
from ragenv_train.run_folder import hub
from ragenv_train.run_folder.checkpoints import Checkpoint, Checkpoints, State
from ragenv_train.run_folder.export import describe_model, prompt_format_of, write_policy
from ragenv_train.run_folder.inputs import Inputs
from ragenv_train.run_folder.interrupts import Interrupts
from ragenv_train.run_folder.recorder import Recorder
from ragenv_train.sources import Source
from ragenv_train.workers import Workers
from ragenv_train.workers.backend import WorkerLost

logger = logging.getLogger(__name__)

_REPLAY = "replay.jsonl"
_PART_OF_A_STEP = (
    "The weights also hold a part of step %d's update, so the run will not be bit for bit what it "
    "would have been without the stop."
)


class Saver:
    def __init__(
        self,
        settings: RunSettings,
        recorder: Recorder,
        workers: Workers,
        source: Source,
        kl: KlController,
        imitation: Imitation,
        inputs: Inputs,
    ) -> None:
        self._inputs = inputs
        self._settings, self._recorder, self._folder = settings, recorder, recorder.folder
        self._workers, self._source, self._kl = workers, source, kl
        self._checkpoints = Checkpoints(self._folder.path)
        self.interrupts = Interrupts()
        self._imitation = imitation
        self._position = source.position()
        self._replay = imitation.replay
        self._kl_coef = kl.coef
        self._saved_step: int | None = None

    def begin(self, checkpoint: Checkpoint | None = None) -> None:
        """Open the run's folder, and check that the workers can write checkpoints to it."""
        self._recorder.open(checkpoint)
        note_as_own(self._folder.path, prompt_format_of(self._settings, 0, {}))
        if self._settings.cluster.address:
            self._workers.run(_check_visible, self._folder.path)

    def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self._workers.run(load_state, checkpoint.path, state.base_fingerprint)
        self._workers.publish(version=state.step)
        self._kl.restore(state.kl_coef)
        self._position = checkpoint.source_position(self._settings.train.first_seed)
        self._source.restore(self._position)
        if (checkpoint.path / _REPLAY).exists():
            self._replay = self._imitation.replay = tuple(read_episodes(checkpoint.path / _REPLAY))
        self._kl_coef = self._kl.coef
        self._saved_step = state.step if state.is_recorded else None
        self.begin(checkpoint)
        logger.info("Going on from step %d.", state.step)
        if state.holds_part_of_next_step:
            logger.warning(_PART_OF_A_STEP, state.step + 1)
        if changes := self._inputs.task_changes(state.inputs):
            text = (
                f"The tasks are not those that the run had before: {', '.join(changes)} has changed. "
                f"Results up to step {state.step} cannot be compared with later ones."
            )
            logger.warning("%s", text)
            self._recorder.warn(TASKS_CHANGED, text)

    @contextlib.contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        """If an error or a signal ends the block, save the last finished step."""
        try:
            yield
        except WorkerLost:
            raise
        except BaseException as error:
            if self._recorder.step > 0 or isinstance(error, KeyboardInterrupt):
                with self.interrupts.deferred():
                    self._save_after_stop()
            raise

    def finish_step(self) -> None:
        """Note that the run's state is now that of a whole step."""
        self._position = self._source.position()
        self._replay = self._imitation.replay
        self._kl_coef = self._kl.coef

    def save_if_due(self) -> None:
        settings, success = self._settings.checkpoints, self._recorder.val_success
        is_regular = settings.every is not None and self._recorder.step % settings.every == 0
        if is_regular or (settings.keep_best and self._checkpoints.would_be_best(success)):
            self.save()

    def save(self, again: bool = False, holds_part_of_next_step: bool = False) -> None:
        """Save the last finished step. If it is saved already, only `again` does so anew."""
        recorder, settings = self._recorder, self._settings.checkpoints
        if self._saved_step == recorder.step and not again:
            return
        state = State(
            step=recorder.step,
            kl_coef=self._kl_coef,
            guards=recorder.guards,
            wandb_id=recorder.wandb_id,
            val_success=None if holds_part_of_next_step else recorder.val_success,
            source_position=self._position,
            inputs=self._inputs,
            is_recorded=recorder.is_recorded,
            holds_part_of_next_step=holds_part_of_next_step,
        )
        with self.interrupts.deferred():
            path = self._checkpoints.save(state, self._write_checkpoint)
            self._saved_step = recorder.step
        if not holds_part_of_next_step:  # Otherwise the user may prefer the checkpoint before.
            self._checkpoints.prune(settings.keep, settings.keep_best)
        if settings.repo and (failure := hub.upload(settings.repo, path)):
            recorder.warn("upload", failure)

    def export(self, name: str) -> None:
        """Write the policy as a model, to the folder `name` in the run's folder."""
        with self._folder.replacing_model(name) as draft:
            self._workers.run(_write_policy, draft)
            describe_model(
                draft,
                self._settings,
                self._recorder.envs.tokenizer,
                self._recorder.step,
                self._inputs.paths,
            )
            if self._recorder.seen:
                self._recorder.seen.write(draft)

    def _save_after_stop(self) -> None:
        """A second failure is only reported, so that it does not hide the first."""
        step = self._recorder.step
        if self._saved_step != step and not self._workers.can_save:
            logger.warning("The learner cannot be reached, so step %d is not saved.", step)
            return
        with contextlib.suppress(OSError):  # The weights matter more than the logs.
            self._recorder.write_what_there_is()
        try:
            if self._saved_step != step:
                is_mixed = self._workers.run(_last_updated_in) > step
                self.save(holds_part_of_next_step=is_mixed)
                if is_mixed:
                    logger.warning(_PART_OF_A_STEP, step + 1)
        except Exception as error:
            logger.warning("Step %d could not be saved: %s", step, error)
            return
        logger.warning("Saved step %d. The same command goes on from there.", step)
        with contextlib.suppress(OSError):
            self._recorder.write_report()

    def _write_checkpoint(self, draft: Path) -> int | None:
        if self._replay:
            write_episodes(draft / _REPLAY, self._replay)
        if self._recorder.seen:
            self._recorder.seen.write(draft)
        return self._workers.run(save_state, draft)


def _last_updated_in(learner: Learner) -> int:
    return learner.last_updated_in


def _write_policy(learner: Learner, folder: Path) -> None:
    write_policy(learner.networks, learner.ranks, folder)


def _check_visible(_: Learner, folder: Path) -> None:
    if not (folder / "config.yaml").exists():
        raise UsageError(
            f"A worker cannot see {folder}. Put --out on a file system that all nodes share."
        )
