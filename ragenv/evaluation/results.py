"""An evaluation's folder. Each episode is written as it ends, so an interrupted one goes on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ragenv import migrations
from ragenv.errors import UsageError
from ragenv.rollout import Episode
from ragenv.rollout.storage import from_record, to_record
from ragenv.runs import append_line, read_lines, read_stored_settings
from ragenv.textfiles import write_text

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
        if path is None:
            return
        if (path / PLAN).is_file():
            stored = read_stored_settings(path / PLAN)
            if changed := [
                key for key in stored | self._plan if stored.get(key) != self._plan.get(key)
            ]:
                raise UsageError(
                    f"{path} holds an evaluation with another {changed[0]}. Use --out."
                )
            self.episodes = read_played(path)
        elif path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(
                f"{path} is in use, and not by an evaluation. Choose another with --out."
            )

    def open(self) -> None:
        if self.path is not None:
            self.path.mkdir(parents=True, exist_ok=True)
            write_text(self.path / PLAN, json.dumps(self._plan, indent=1) + "\n")

    def discard_if_empty(self) -> None:
        """Remove a folder in which nothing was played, as after a wrong model name."""
        if self.path is not None and [file.name for file in self.path.glob("*")] == [PLAN]:
            (self.path / PLAN).unlink()
            self.path.rmdir()

    def add(self, episode: Episode) -> None:
        self.episodes[episode.tag, episode.env_seed, episode.member] = episode
        if self.path is not None:
            append_line(self.path / EPISODES, to_record(episode))

    def finish(self, result: Mapping[str, Any]) -> None:
        if self.path is not None:
            text = json.dumps({"format_version": FORMAT_VERSION, **result}, indent=1)
            write_text(self.path / RESULT, text + "\n")


def read_played(folder: Path) -> dict[Key, Episode]:
    """An evaluation's episodes. If one was played again after an outage, its last try counts."""
    if not (folder / PLAN).is_file():
        raise UsageError(f"{folder} is not the folder of an evaluation.")
    episodes = (
        from_record(record, str(folder / EPISODES)) for record in read_lines(folder / EPISODES)
    )
    return {(episode.tag, episode.env_seed, episode.member): episode for episode in episodes}
