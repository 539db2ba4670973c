"""Checkpoints. One gets its name only when it is whole, and is read only if its checksums hold."""

import logging
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from ragenv.errors import UsageError
from ragenv_train.config.settings import CheckpointSettings
from ragenv_train.guards import Guards
from ragenv_train.runs.folder import LOGS

logger = logging.getLogger(__name__)

STATE = "state.json"


class State(BaseModel):
    """All of a run but its tensors. The task stream and every random draw follow from `step`."""

    format_version: Literal[1] = 1
    step: int
    kl_coef: float
    guards: Guards
    wandb_id: str
    val_success: float | None = None
    base_fingerprint: int | None = None
    checksums: dict[str, int] = {}


class Checkpoint(NamedTuple):
    path: Path
    state: State


class Checkpoints:
    def __init__(self, run: Path, settings: CheckpointSettings) -> None:
        self.folder, self._settings = run / "checkpoints", settings

    def latest(self) -> Checkpoint | None:
        """Damaged ones are passed over, with a message. If all are, the run must not start afresh."""
        for draft in sorted(self.folder.glob("*.partial")):
            logger.warning("Passing over %s, which was never finished.", draft)
        paths = self._paths()
        for path in reversed(paths):
            try:
                state = _read_state(path)
                for name, checksum in state.checksums.items():
                    if _checksum(path / name) != checksum:
                        raise OSError(f"{name} is not as it was written")
                return Checkpoint(path, state)
            except (OSError, ValidationError) as error:
                cause = f"{STATE} is not valid" if isinstance(error, ValidationError) else error
                logger.warning("Passing over %s: %s.", path, cause)
        if paths:
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged. Move it away to start again."
            )
        return None

    def is_best(self, val_success: float | None) -> bool:
        scores = self._scores().values()
        return (
            self._settings.keep_best
            and val_success is not None
            and val_success > max(scores, default=-1)
        )

    def save(self, state: State, write_tensors: Callable[[Path], Any]) -> Path:
        for old in self.folder.glob("*.partial"):
            shutil.rmtree(old)
        path = self.folder / f"step-{state.step:06d}"
        (draft := path.with_suffix(".partial")).mkdir(parents=True)
        try:
            fingerprint = write_tensors(draft)
            for name in LOGS:
                shutil.copyfile(self.folder.parent / name, draft / name)
            checksums = {file.name: _checksum(file) for file in sorted(draft.iterdir())}
            state = state.model_copy(
                update={"checksums": checksums, "base_fingerprint": fingerprint}
            )
            (draft / STATE).write_text(state.model_dump_json(indent=1), encoding="utf-8")
            for file in (*draft.iterdir(), draft):
                _flush(file)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        for later in self._paths():  # Only a damaged one can be this far ahead of the run.
            if later.name >= path.name:
                _remove(later)
        draft.rename(path)
        _flush(self.folder)
        self._prune()
        return path

    def _prune(self) -> None:
        scores = self._scores() if self._settings.keep_best else {}
        best = max(scores, key=scores.__getitem__, default=None)
        for path in self._paths()[: -self._settings.keep]:
            if path != best:
                _remove(path)

    def _scores(self) -> dict[Path, float]:
        scores = {}
        for path in self._paths():
            try:
                score = _read_state(path).val_success
            except (OSError, ValidationError):
                continue
            if score is not None:
                scores[path] = score
        return scores

    def _paths(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("step-*") if path.name[5:].isdigit())


def _read_state(path: Path) -> State:
    try:
        return State.model_validate_json((path / STATE).read_bytes())
    except ValidationError as error:
        for mistake in error.errors():
            if mistake["loc"] == ("format_version",) and isinstance(mistake["input"], int):
                version = mistake["input"]
                raise UsageError(
                    f"{path} has format version {version}; upgrade ragenv to read it."
                ) from None
        raise


def _remove(path: Path) -> None:
    """It loses its name first, so that no half-deleted one is ever taken for a checkpoint."""
    shutil.rmtree(path.rename(path.with_name(f"old-{path.name}.partial")))


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
