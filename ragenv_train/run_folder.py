"""Everything that a run writes."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ragenv.config.loader import dump
from ragenv.errors import UsageError
from ragenv.rollout import Episode, write_episodes
from ragenv_train.config.settings import RunSettings

PROMPT_FORMAT_FILE = "ragenv_prompt.json"
PROMPT_FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, settings: RunSettings) -> None:
        """Checks that the folder is free, and writes nothing yet."""
        assert settings.out is not None
        self.path = Path(settings.out).expanduser()
        self._settings = settings
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise self._taken()

    def create(self) -> None:
        try:
            (self.path / "episodes").mkdir(parents=True)
        except FileExistsError:
            raise self._taken() from None
        except OSError as error:
            raise UsageError(f"Cannot create {self.path}: {error.strerror}.") from error
        text = dump(self._settings.model_dump(mode="json"))
        (self.path / "config.yaml").write_text(text, encoding="utf-8")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a step's metrics. JSON has no NaN, so what is not finite becomes null."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")

    def save_episodes(
        self, stream: str, step: int, episodes: Iterable[Episode], groups: float = math.inf
    ) -> None:
        """Write the episodes of the first `groups` groups."""
        if episodes := [episode for episode in episodes if episode.group < groups]:
            write_episodes(self.path / "episodes" / f"{stream}-{step:06d}.jsonl", episodes)

    def save_model(self, model: Any, tokenizer: Any) -> None:
        """A plain Hugging Face folder. It gets its name only when it is whole."""
        partial = self.path / "model.partial"
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        prompt_format = {
            "format_version": PROMPT_FORMAT_VERSION,
            **self._settings.model_dump(mode="json", include={"envs", "turn", "context"}),
        }
        (partial / PROMPT_FORMAT_FILE).write_text(json.dumps(prompt_format, indent=2) + "\n")
        partial.rename(self.path / "model")

    def _taken(self) -> UsageError:
        return UsageError(f"{self.path} is in use. Choose another folder with --out, or delete it.")
