"""Episodes as JSON Lines: one object per line, each with its format version."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ragenv.errors import UsageError, check_format_version
from ragenv.rollout.episode import Episode

FORMAT_VERSION = 1

_EPISODE = TypeAdapter(Episode)


def write_episodes(path: str | Path, episodes: Iterable[Episode]) -> None:
    with Path(path).open("w", encoding="utf-8") as file:
        for episode in episodes:
            file.write(json.dumps(to_record(episode), separators=(",", ":")) + "\n")


def read_episodes(path: str | Path) -> list[Episode]:
    try:
        with Path(path).open("rb") as file:
            return [
                from_record(line, f"{path}, line {number}")
                for number, line in enumerate(file, start=1)
                if line.strip()
            ]
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def to_record(episode: Episode) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **_EPISODE.dump_python(episode)}


def from_record(record: Any, where: str) -> Episode:
    """`record` is what `to_record` gave, or its JSON as bytes. `where` names it in errors."""
    try:
        record = json.loads(record) if isinstance(record, bytes) else record
        check_format_version(record["format_version"], FORMAT_VERSION, where)
        return _EPISODE.validate_python(record)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split("\n")[:3])
        raise UsageError(f"{where} is not an episode: {cause}") from None
