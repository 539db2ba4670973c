"""Episodes as JSON Lines: one object per line, each with its format version.

An episode names its images by their ids. The first line of a file that names an image also holds it,
as a file in base64, under `images`. So a file is read from its start, and has each image once.
"""

import base64
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ragenv.errors import UsageError, check_format_version
from ragenv.files.text import read_text, replacing
from ragenv.images import Image
from ragenv.rollout.episode import Episode

FORMAT_VERSION = 2

_MAX_BYTES = 1 << 36
_EPISODE = TypeAdapter(Episode)


def write_episodes(path: str | Path, episodes: Iterable[Episode]) -> None:
    with replacing(Path(path)) as draft, draft.open("w", encoding="utf-8") as file:
        writer = RecordWriter()
        for episode in episodes:
            file.write(json.dumps(writer.record(episode), separators=(",", ":")) + "\n")


def read_episodes(path: str | Path) -> list[Episode]:
    lines = enumerate(read_text(Path(path), _MAX_BYTES).split("\n"), start=1)
    reader = RecordReader()
    return [
        reader.episode(line, f"{path}, line {number}") for number, line in lines if line.strip()
    ]


class RecordWriter:
    """Makes the records of one file, in order. `stored` are the ids of the images that it has."""

    def __init__(self, stored: Iterable[str] = ()) -> None:
        self._stored = set(stored)

    def record(self, episode: Episode) -> dict[str, Any]:
        named: dict[str, Image] = {}
        record = {"format_version": FORMAT_VERSION, **_EPISODE.dump_python(episode, context=named)}
        if new := {id: image.to_base64() for id, image in named.items() if id not in self._stored}:
            record["images"] = new
            self._stored.update(new)
        return record


class RecordReader:
    """Reads the records of one file, in order."""

    def __init__(self) -> None:
        self.images = _Images()

    def episode(self, record: Any, where: str) -> Episode:
        """`record` is what a `RecordWriter` gave, or its JSON. `where` names it in errors."""
        try:
            record = json.loads(record) if isinstance(record, str | bytes) else record
            check_format_version(record["format_version"], FORMAT_VERSION, where)
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise _not_an_episode(where, error) from None
        try:
            for id, data in dict(record.get("images") or {}).items():
                self.images[id] = Image.restore(base64.b64decode(data, validate=True))
            return _EPISODE.validate_python(record, context=self.images)
        except (ValueError, TypeError) as error:
            raise _not_an_episode(where, error) from None


class _Images(dict[str, Image]):
    def __missing__(self, id: str) -> Image:
        raise ValueError(f"The image {id} is in none of the lines up to this one")


def _not_an_episode(where: str, error: Exception) -> UsageError:
    cause = " ".join(str(error).split("\n")[:3])
    return UsageError(f"{where} is not an episode: {cause}")
