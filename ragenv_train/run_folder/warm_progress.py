"""Saves a warm start that is under way, so that the same command goes on with it."""

import contextlib
import json
import logging
import shutil
import time
from collections.abc import Iterator, Sequence

from ragenv.files.runs import read_versioned
from ragenv.files.text import write_text
from ragenv.rollout import Episode
from ragenv.splits import task_id
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.state import load_state, save_state
from ragenv_train.run_folder.folder import RunFolder
from ragenv_train.run_folder.interrupts import Interrupts
from ragenv_train.workers import Workers

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

_STATE = "state.json"
_SECONDS_BETWEEN_SAVES = 600


class WarmProgress:
    def __init__(
        self,
        settings: RunSettings,
        episodes: Sequence[Episode],
        folder: RunFolder,
        workers: Workers,
        interrupts: Interrupts,
    ) -> None:
        self._folder, self._workers, self._interrupts = folder, workers, interrupts
        self._path = folder.path / "warm_start"
        recipe = settings.model_dump_json(
            include={"seed", "model", "lora", "actor", "critic", "kl", "advantage", "warm_start"}
        )
        tokens = [[(turn.prompt.ids, turn.reply.ids) for turn in each.turns] for each in episodes]
        self._identity = task_id(recipe + json.dumps(tokens))
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
        self.losses: list[float] = []
        """One for each update so far."""

    def restore(self) -> None:
        if not (self._path / _STATE).exists():
            return
        state = read_versioned(self._path / _STATE, FORMAT_VERSION)
        if state["identity"] != self._identity:
            logger.warning("The warm start has other settings or episodes now, so it begins anew.")
            return
        self._workers.run(load_state, self._path, state["base_fingerprint"])
        self.losses = state["losses"]
        logger.info("Going on with the warm start from update %d.", len(self.losses))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Ctrl-C waits for the end of the block."""
        with self._interrupts.deferred():
            yield
            if time.monotonic() > self._next_save:
                self._save()

    @contextlib.contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        """If the block ends well, it must have saved a checkpoint, which replaces what is saved here."""
        try:
            yield
        except BaseException:
            if self.losses and self._workers.can_save:
                with self._interrupts.deferred():
                    self._save()
                logger.warning("Saved the warm start. The same command goes on with it.")
            raise
        shutil.rmtree(self._path, ignore_errors=True)

    def _save(self) -> None:
        with self._folder.replacing_model(self._path.name) as draft:
            draft.mkdir()
            state = {
                "format_version": FORMAT_VERSION,
                "identity": self._identity,
                "losses": self.losses,
                "base_fingerprint": self._workers.run(save_state, draft),
            }
            write_text(draft / _STATE, json.dumps(state))
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
