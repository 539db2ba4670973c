"""Saves a run in progress to checkpoints, restores it from them, and exports its model."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ragenv.errors import UsageError
from ragenv.rollout import read_episodes, write_episodes
from ragenv_train.algorithms.kl import KlController
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.imitation import Imitation
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.state import load_state, save_state
from ragenv_train.run_folder import hub
from ragenv_train.run_folder.checkpoints import Checkpoint, Checkpoints, State
from ragenv_train.run_folder.export import describe_model, write_policy
from ragenv_train.run_folder.interrupts import Interrupts
from ragenv_train.run_folder.recorder import Recorder
from ragenv_train.sources import Source
from ragenv_train.workers import Workers
from ragenv_train.workers.backend import WorkerLost

logger = logging.getLogger(__name__)

_REPLAY = "replay.jsonl"


class Saver:
    def __init__(
        self,
        settings: RunSettings,
        recorder: Recorder,
        workers: Workers,
        source: Source,
        kl: KlController,
        imitation: Imitation,
    ) -> None:
        self._settings, self._recorder, self._folder = settings, recorder, recorder.folder
        self._workers, self._source, self._kl = workers, source, kl
        self._checkpoints = Checkpoints(self._folder.path)
        self.interrupts = Interrupts()
        self._imitation = imitation
        self._position = source.position()
        self._replay = imitation.replay
        self._finished_step = 0
        self._saved_step: int | None = None

    def begin(self, checkpoint: Checkpoint | None = None) -> None:
        """Open the run's folder, and check that the workers can write checkpoints to it."""
        self._recorder.open(checkpoint)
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
        self._finished_step = self._saved_step = state.step
        self.begin(checkpoint)
        logger.info("Going on from step %d.", state.step)

    @contextlib.contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        """If an error or a signal ends the block, save the last finished step if it is still intact."""
        try:
            yield
        except WorkerLost:
            raise
        except BaseException as error:
            step = self._recorder.step
            is_intact = step == self._finished_step and not self._workers.is_mid_step
            if is_intact and (step > 0 or isinstance(error, KeyboardInterrupt)):
                self.save()
                self._recorder.write_report()
                logger.warning("Saved step %d. The same command goes on from there.", step)
            raise

    def finish_step(self) -> None:
        """Note that the run's state is now that of a whole step, and save it if that is due."""
        self._finished_step = self._recorder.step
        self._position = self._source.position()
        self._replay = self._imitation.replay
        self._workers.is_mid_step = False
        settings, success = self._settings.checkpoints, self._recorder.val_success
        is_regular = settings.every is not None and self._recorder.step % settings.every == 0
        if is_regular or (settings.keep_best and self._checkpoints.would_be_best(success)):
            self.save()

    def save(self, again: bool = False) -> None:
        """Save the last finished step. If it is saved already, only `again` does so anew."""
        recorder, settings = self._recorder, self._settings.checkpoints
        if self._saved_step == recorder.step and not again:
            return
        state = State(
            step=recorder.step,
            kl_coef=self._kl.coef,
            guards=recorder.guards,
            wandb_id=recorder.wandb_id,
            val_success=recorder.val_success,
            source_position=self._position,
        )
        path = self._checkpoints.save(state, self._write_checkpoint)
        self._checkpoints.prune(settings.keep, settings.keep_best)
        self._saved_step = recorder.step
        if settings.repo and (failure := hub.upload(settings.repo, path)):
            recorder.guards.warnings.append({"step": state.step, "kind": "upload", "text": failure})
            self._folder.save_warnings(recorder.guards.warnings)

    def export(self, name: str) -> None:
        """Write the policy as a model, to the folder `name` in the run's folder."""
        with self._folder.replacing_model(name) as draft:
            self._workers.run(_write_policy, draft)
            describe_model(
                draft, self._settings, self._recorder.envs.tokenizer, self._recorder.step
            )
            if self._recorder.seen:
                self._recorder.seen.write(draft)

    def _write_checkpoint(self, draft: Path) -> int | None:
        if self._replay:
            write_episodes(draft / _REPLAY, self._replay)
        if self._recorder.seen:
            self._recorder.seen.write(draft)
        return self._workers.run(save_state, draft)


def _write_policy(learner: Learner, folder: Path) -> None:
    write_policy(learner.networks, learner.ranks, folder)


def _check_visible(_: Learner, folder: Path) -> None:
    if not (folder / "config.yaml").exists():
        raise UsageError(
            f"A worker cannot see {folder}. Put --out on a file system that all nodes share."
        )
