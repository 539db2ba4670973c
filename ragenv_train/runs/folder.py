"""The run folder, bar its checkpoints."""

import fcntl
import json
import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from ragenv.config.loader import dump
from ragenv.errors import UsageError
from ragenv.rollout import Episode, write_episodes
from ragenv.runs import (
    BASELINES_FILE,
    PROMPT_FORMAT_FILE,
    PROMPT_FORMAT_VERSION,
    append_line,
    read_metrics,
    write_vocabulary,
)
from ragenv.textfiles import read_text, write_text
from ragenv_train.config.settings import RunSettings

LOGS = ("config.yaml", "metrics.jsonl", "warnings.jsonl")


class RunFolder:
    """Opening it writes nothing into a folder that is not yet a run's."""

    def __init__(self, out: str | None) -> None:
        assert out is not None
        self.path = Path(out).expanduser().absolute()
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

    def begin(
        self, settings: RunSettings, tokenizer: Any, checkpoint: Path | None, step: int
    ) -> None:
        """Put the logs back to how they were at `checkpoint`, or start them."""
        self.claim()
        (episodes := self.path / "episodes").mkdir(exist_ok=True)
        for name in LOGS:
            write_text(
                self.path / name, read_text(checkpoint / name, 1 << 32) if checkpoint else ""
            )
        write_text(
            self.path / "config.yaml", dump(settings.model_dump(mode="json", exclude={"out"}))
        )
        for path in episodes.glob("*.jsonl"):
            found = re.fullmatch(r"(?:train|val|warm)-(\d+)", path.stem)
            if found and (checkpoint is None or int(found[1]) > step):
                path.unlink()
        write_vocabulary(episodes, tokenizer)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a step's metrics. JSON has no NaN, so what is not finite becomes null."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        append_line(self.path / "metrics.jsonl", {"step": step, **finite})

    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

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
        path = self.path / "model" / PROMPT_FORMAT_FILE
        return int(json.loads(read_text(path))["step"]) if path.exists() else None

    def draft_model(self) -> Path:
        shutil.rmtree(draft := self.path / "model.partial", ignore_errors=True)
        return draft

    def finish_model(self, name: str, settings: RunSettings, tokenizer: Any, step: int) -> None:
        """Add what a user of the weights needs, and only then give the folder its name."""
        draft, old = self.path / "model.partial", self.path / "model.old"
        stored = settings.model_dump(mode="json", include={"envs", "turn", "context"})
        if template := stored["context"]["chat_template"]:
            tokenizer.chat_template, stored["context"]["chat_template"] = (
                read_text(Path(template)),
                None,
            )
        tokenizer.save_pretrained(draft)
        stored["envs"] = {
            tag: stored["envs"][tag] for tag in settings.val_stream.tags or settings.envs
        }
        stored |= {"format_version": PROMPT_FORMAT_VERSION, "step": step, "env": settings.env}
        base = {
            "name": settings.model.name,
            "subfolder": settings.model.subfolder,
            "seed": settings.seed,
        }
        stored |= {"profile": settings.profile, "base": base}
        write_text(draft / PROMPT_FORMAT_FILE, json.dumps(stored, indent=2) + "\n")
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
