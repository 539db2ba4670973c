"""The files of a run's folder, apart from its checkpoints."""

import contextlib
import fcntl
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from ragenv.config.loader import dump
from ragenv.errors import UsageError
from ragenv.rollout import Episode, write_episodes
from ragenv.runs import BASELINES_FILE, append_line, read_prompt_format, write_vocabulary
from ragenv.textfiles import read_text, write_text, writing
from ragenv_train.config.settings import RunSettings
from ragenv_train.run_folder.checkpoints import LOGS, Checkpoint

_MAX_LOG_BYTES = 1 << 32


class RunFolder:
    """It is locked while it is open. Opening it writes nothing into a folder that is not a run's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: IO[str] | None = None

    def __enter__(self) -> Self:
        if self.path.is_dir() and (self.path / ".lock").exists():
            self._acquire()
        elif (self.path / "checkpoints").is_dir() and (self.path / "config.yaml").is_file():
            self._acquire()  # A copy of a run may have lost its hidden files.
        elif self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UsageError(f"{self.path} is in use, and not by a run. Choose another with --out.")
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self._lock.close()

    def claim(self) -> None:
        if self._lock is None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"Cannot create {self.path}: {error.strerror}.") from error
            self._acquire()

    def begin(self, settings: RunSettings, tokenizer: Any, checkpoint: Checkpoint | None) -> None:
        """Put the logs back to how they were at `checkpoint`, or start them."""
        self.claim()
        for name in LOGS:
            text = read_text(checkpoint.path / name, _MAX_LOG_BYTES) if checkpoint else ""
            write_text(self.path / name, text)
        config = dump(settings.model_dump(mode="json", exclude={"out"}))
        write_text(self.path / "config.yaml", config)
        episodes = self.path / "episodes"
        episodes.mkdir(exist_ok=True)
        for path in episodes.glob("*.jsonl"):
            found = re.fullmatch(r"(?:train|val|warm)-(\d+)", path.stem)
            if found and (checkpoint is None or int(found[1]) > checkpoint.state.step):
                path.unlink()
        write_vocabulary(episodes, tokenizer)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a step's metrics. JSON has no NaN, so what is not finite becomes null."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        append_line(self.path / "metrics.jsonl", {"step": step, **finite})

    def drop_last_row(self) -> None:
        path = self.path / "metrics.jsonl"
        write_text(path, "".join(read_text(path, _MAX_LOG_BYTES).splitlines(keepends=True)[:-1]))

    def save_warnings(self, warnings: Iterable[Mapping[str, Any]]) -> None:
        write_text(
            self.path / "warnings.jsonl", "".join(json.dumps(each) + "\n" for each in warnings)
        )

    def save_episodes(self, kind: str, step: int, episodes: Sequence[Episode]) -> None:
        if episodes:
            write_episodes(self.path / "episodes" / f"{kind}-{step:06d}.jsonl", episodes)

    def save_baselines(self, figures: Mapping[str, Any]) -> None:
        write_text(
            self.path / BASELINES_FILE, json.dumps({"format_version": 1, "baselines": figures})
        )

    def exported_step(self) -> int | None:
        stored = read_prompt_format(str(self.path / "model"))
        return int(stored["step"]) if stored else None

    @contextlib.contextmanager
    def replacing_model(self, name: str) -> Iterator[Path]:
        """Gives a folder to write a model to. It gets its `name` only once it is whole."""
        draft, old = self.path / "model.partial", self.path / "model.old"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            with writing(self.path / name):
                yield draft
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        shutil.rmtree(old, ignore_errors=True)
        if (self.path / name).exists():
            (self.path / name).rename(old)
        draft.rename(self.path / name)
        shutil.rmtree(old, ignore_errors=True)

    def _acquire(self) -> None:
        self._lock = (self.path / ".lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise UsageError(
                f"Another run is using {self.path}. Choose another with --out."
            ) from None
