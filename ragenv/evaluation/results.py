"""An evaluation's folder. Each episode is written as it ends, so an interrupted one goes on."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ragenv.config.loader import escape
from ragenv.config.play import PlaySettings
from ragenv.config.storable import StorableSettings
from ragenv.errors import UsageError
from ragenv.files import migrations
from ragenv.files.locks import contents, locked
from ragenv.files.runs import append_line, read_lines, read_stored_settings
from ragenv.files.text import write_text
from ragenv.rollout import Episode
from ragenv.rollout.storage import RecordReader, RecordWriter

FORMAT_VERSION = 1
PLAN, RESULT, EPISODES = "plan.json", "result.json", "episodes.jsonl"

Key = tuple[str, int, int]
"""A tag, an environment seed and a member."""


class ResultFolder:
    """With no `path`, episodes are kept only in memory."""

    def __init__(self, path: Path | None, plan: Mapping[str, Any]) -> None:
        self.path = path
        self._plan = {"format_version": migrations.FORMAT_VERSION, **json.loads(json.dumps(plan))}
        self.episodes: dict[Key, Episode] = {}
        self._writer = RecordWriter()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the folder for the block, and read the episodes that it already holds."""
        path = self.path
        if path is None:
            yield
            return
        if path.exists() and not (path / PLAN).is_file() and (not path.is_dir() or contents(path)):
            raise UsageError(
                f"{path} is in use, and not by an evaluation. Choose another with --out."
            )
        with locked(path, "evaluation"):
            if (path / PLAN).is_file():
                self._check_plan(read_stored_settings(path / PLAN))
                reader = RecordReader()
                self.episodes = read_played(path, reader)
                self._writer = RecordWriter(stored=reader.images)
            write_text(path / PLAN, json.dumps(self._plan, indent=1) + "\n")
            try:
                yield
            finally:
                if contents(path) == {PLAN}:  # Nothing was played, as after a wrong model name.
                    (path / PLAN).unlink()

    def _check_plan(self, stored: dict[str, Any]) -> None:
        # A setting that did not exist when the plan was stored had its default.
        settings = {key: stored[key] for key in PlaySettings.model_fields if key in stored}
        with contextlib.suppress(UsageError):
            filled = PlaySettings.from_stored(escape(settings)).stored()
            stored = stored | {key: filled[key] for key in settings}
        for key in stored | self._plan:
            if stored.get(key) != self._plan.get(key):
                raise UsageError(f"{self.path} holds an evaluation with another {key}. Use --out.")

    def add(self, episode: Episode) -> None:
        self.episodes[episode.tag, episode.env_seed, episode.member] = episode
        if self.path is not None:
            append_line(self.path / EPISODES, self._writer.record(episode))

    def write_result(self, result: Mapping[str, Any]) -> None:
        if self.path is not None:
            text = json.dumps({"format_version": FORMAT_VERSION, **result}, indent=1)
            write_text(self.path / RESULT, text + "\n")


def read_played(folder: Path, reader: RecordReader | None = None) -> dict[Key, Episode]:
    """An evaluation's episodes. If one was played again after an outage, its last try counts."""
    if not (folder / PLAN).is_file():
        raise UsageError(f"{folder} is not the folder of an evaluation.")
    reader = reader or RecordReader()
    episodes = (
        reader.episode(record, str(folder / EPISODES)) for record in read_lines(folder / EPISODES)
    )
    return {(episode.tag, episode.env_seed, episode.member): episode for episode in episodes}


def without_secrets(episode: Episode, settings: StorableSettings) -> Episode:
    """The episode as it may be stored. An error often quotes the request that failed."""
    if episode.error is None:
        return episode
    return dataclasses.replace(episode, error=settings.redacted(episode.error))
