"""Episodes as JSON Lines: one object per line, each with its format version."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ragenv.errors import UsageError, check_format_version
from ragenv.files.text import read_text, replacing
from ragenv.rollout.episode import Episode

FORMAT_VERSION = 1

_MAX_BYTES = 1 << 36
_EPISODE = TypeAdapter(Episode)


def write_episodes(path: str | Path, episodes: Iterable[Episode]) -> None:
    with replacing(Path(path)) as draft, draft.open("w", encoding="utf-8") as file:
        for episode in episodes:
            file.write(json.dumps(to_record(episode), separators=(",", ":")) + "\n")


def read_episodes(path: str | Path) -> list[Episode]:
    lines = enumerate(read_text(Path(path), _MAX_BYTES).split("\n"), start=1)
    return [from_record(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def to_record(episode: Episode) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **_EPISODE.dump_python(episode)}


def from_record(record: Any, where: str) -> Episode:
    """`record` is what `to_record` gave, or its JSON. `where` names it in errors."""
    try:
        record = json.loads(record) if isinstance(record, str | bytes) else record
        check_format_version(record["format_version"], FORMAT_VERSION, where)
        return _EPISODE.validate_python(record)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split("\n")[:3])
        raise UsageError(f"{where} is not an episode: {cause}") from None
