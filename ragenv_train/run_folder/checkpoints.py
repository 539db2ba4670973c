"""A checkpoint is written to a draft folder and then renamed. It is read only if its checksums match."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel
from safetensors import safe_open

from ragenv.config.files import checksum
from ragenv.config.loader import read_layer
from ragenv.errors import UsageError, check_format_version
from ragenv.files.text import writing
from ragenv.rollout.state_manager import first_seeds, groups_per_tag
from ragenv_train.config.settings import RunSettings
from ragenv_train.run_folder.guards import Guards
from ragenv_train.run_folder.inputs import Inputs

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE = "state.json"
LOGS = ("config.yaml", "metrics.jsonl", "warnings.jsonl")
"""The files of the run's folder of which each checkpoint holds a copy."""


class UnfinishedWarmStart(BaseModel):
    """How far a warm start has come."""

    identity: str
    """A hash of its settings and of its episodes' tokens."""
    losses: list[float] = []
    """The loss of each update so far."""


class CheckpointState(BaseModel):
    """The small parts of a run's state. Every random draw follows from `step`."""

    format_version: int = FORMAT_VERSION
    step: int
    kl_coef: float
    guards: Guards
    wandb_id: str
    val_success: float | None = None
    source_position: dict[str, Any] = {}
    """The position of the task order, and the seats' baselines under `seat_means`."""
    base_fingerprint: int | None = None
    checksums: dict[str, int] = {}
    inputs: Inputs = Inputs()
    is_recorded: bool = True
    """False if the run stopped after the step's update, and before its validation and its checks."""
    holds_part_of_next_step: bool = False
    """True if the run stopped in the next step's update, after some of its optimiser steps."""
    warm_start: UnfinishedWarmStart | None = None
    """Set in a checkpoint of step 0 that was saved before the warm start had ended."""


class Damaged(UsageError):
    """A checkpoint's files are not as they were written."""


class Checkpoint(NamedTuple):
    path: Path
    state: CheckpointState

    @classmethod
    def open(cls, path: Path) -> Self:
        state = _read_state(path)
        for name, stored in state.checksums.items():
            if not (path / name).is_file() or checksum(path / name) != stored:
                raise Damaged(f"{path}: {name} is not as it was written.")
        return cls(path, state)

    def has_critic(self) -> bool:
        with safe_open(self.path / "rank-0.safetensors", "pt") as file:
            return any(name.startswith("critic.") for name in list(file.keys()))

    def task_position(self, first_seed: int) -> dict[str, Any]:
        """Where the task order goes on, in a run whose `train.first_seed` is now `first_seed`."""
        before, position = self.settings(), self.state.source_position
        if not position:  # Its run played the same number of new tasks in every step.
            shares = groups_per_tag(before.envs, before.train)
            position = {
                "next_seeds": first_seeds(shares, before.train, before.seed, self.state.step)
            }
        shift = first_seed - before.train.first_seed
        next_seeds = {tag: seed + shift for tag, seed in position.get("next_seeds", {}).items()}
        return position | {"next_seeds": next_seeds}

    def settings(self) -> RunSettings:
        """The run's settings at this checkpoint. The environment variables that they name are not read."""
        return RunSettings.from_stored(read_layer(self.path / "config.yaml"))


class Checkpoints:
    """The checkpoints of the run in the folder `run`."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def latest(self) -> Checkpoint | None:
        """The latest that is not damaged. If all are, that is an error, and not a fresh start."""
        for draft in sorted(self.folder.glob("*.partial")):
            logger.warning("Passing over %s, which was never finished.", draft)
        paths = self._paths()
        for path in reversed(paths.values()):
            try:
                return Checkpoint.open(path)
            except Damaged as error:
                logger.warning("Passing over %s", error)
        if paths:
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged. Move it away to start again."
            )
        return None

    def best(self) -> Checkpoint | None:
        """The one with the best validation, or the earliest of equals. Its files are not checked."""
        validated = []
        for path in self._paths().values():
            with contextlib.suppress(Damaged):
                if (state := _read_state(path)).val_success is not None:
                    validated.append(Checkpoint(path, state))
        return max(validated, key=lambda each: each.state.val_success or 0.0, default=None)

    def find(self, step: int | str) -> Checkpoint:
        """The checkpoint that `best`, `last` or a step's number stands for."""
        paths = self._paths()
        if not paths:
            raise UsageError(
                f"{self.folder.parent} is not the folder of a run with checkpoints. Give the folder "
                "that holds checkpoints/, and choose one of them with --step."
            )
        if list(paths) == [0] and Checkpoint.open(paths[0]).state.warm_start:
            raise UsageError("The run stopped in its warm start. Its command goes on from there.")
        kept = f"The run has kept the steps {', '.join(map(str, paths))}."
        if step == "best":
            if (best := self.best()) is None:
                raise UsageError(f"No checkpoint was validated, so none is the best. {kept}")
            return Checkpoint.open(best.path)
        if step == "last":
            return Checkpoint.open(paths[max(paths)])
        if not str(step).isdecimal():
            raise UsageError(f"--step takes best, last or a step's number, not {step!r}. {kept}")
        if int(step) not in paths:
            raise UsageError(f"There is no checkpoint of step {step}. {kept}")
        return Checkpoint.open(paths[int(step)])

    def would_be_best(self, val_success: float | None) -> bool:
        if val_success is None:
            return False
        best = self.best()
        return best is None or val_success > (best.state.val_success or 0.0)

    def save(self, state: CheckpointState, write_files: Callable[[Path], int | None]) -> Path:
        """`write_files` fills a folder, and returns the fingerprint of the base weights."""
        for old in self.folder.glob("*.partial"):
            shutil.rmtree(old)
        path = self.folder / f"step-{state.step:06d}"
        draft = path.with_suffix(".partial")
        draft.mkdir(parents=True)
        try:
            with writing(path):
                self._fill(draft, state, write_files)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        for step, other in self._paths().items():
            if step >= state.step:  # It is damaged, or this one replaces it.
                _remove(other)
        draft.rename(path)
        _flush(self.folder)
        return path

    def prune(self, keep: int, keep_best: bool) -> None:
        """Remove all but the latest `keep` checkpoints, and perhaps the best."""
        best = self.best() if keep_best else None
        for path in list(self._paths().values())[:-keep]:
            if best is None or path != best.path:
                _remove(path)

    def _fill(
        self, draft: Path, state: CheckpointState, write_files: Callable[[Path], int | None]
    ) -> None:
        state.base_fingerprint = write_files(draft)
        for name in LOGS:
            shutil.copyfile(self.folder.parent / name, draft / name)
        state.checksums = {file.name: checksum(file) for file in sorted(draft.iterdir())}
        (draft / STATE).write_text(state.model_dump_json(indent=1), encoding="utf-8")
        for file in (*draft.iterdir(), draft):
            _flush(file)

    def _paths(self) -> dict[int, Path]:
        """The checkpoints' folders by step, in ascending order."""
        steps = {path: path.name.removeprefix("step-") for path in self.folder.glob("step-*")}
        return dict(sorted((int(step), path) for path, step in steps.items() if step.isdecimal()))


def _read_state(path: Path) -> CheckpointState:
    try:
        stored = dict(json.loads((path / STATE).read_bytes()))
        if isinstance(version := stored.get("format_version"), int):
            check_format_version(version, FORMAT_VERSION, path)
        return CheckpointState.model_validate(stored)
    except UsageError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise Damaged(f"{path}: {STATE} is missing or not valid.") from error


def _remove(path: Path) -> None:
    """Rename the folder first, so that a half-deleted one is never taken for a checkpoint."""
    shutil.rmtree(path.rename(path.with_name(f"old-{path.name}.partial")))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
