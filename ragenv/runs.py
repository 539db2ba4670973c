"""The files of a run folder that are read without the trainer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ragenv.errors import UsageError
from ragenv.textfiles import read_text, write_text

PROMPT_FORMAT_FILE = "ragenv_prompt.json"
PROMPT_FORMAT_VERSION = 1
BASELINES_FILE = "baselines.json"
VOCABULARY_FILE = "vocabulary.json"

_MAX_BYTES = 1 << 32


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects of a log that may be missing, or still in the middle of its last line."""
    *lines, unfinished = read_text(path, _MAX_BYTES).split("\n") if path.exists() else [""]
    records = []
    for number, line in enumerate([*lines, unfinished], start=1):
        try:
            records += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            if number <= len(lines):
                raise UsageError(f"{path}, line {number} is not a JSON object.") from None
    return records


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_lines(folder / "metrics.jsonl")


def write_vocabulary(folder: Path, tokenizer: Any) -> None:
    """The text of each id, so that episodes can be shown token by token without the tokenizer."""
    if not (folder / VOCABULARY_FILE).exists():
        texts = tokenizer.batch_decode([[id] for id in range(len(tokenizer))])
        write_text(folder / VOCABULARY_FILE, json.dumps(texts))


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    """A last line that was never finished is dropped first."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    try:
        stored = dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object: {error}") from None
    if (found := stored.get("format_version")) != version:
        raise UsageError(f"{path} has format version {found}; upgrade ragenv to read it.")
    return stored


def read_prompt_format(model_folder: str) -> dict[str, Any] | None:
    path = Path(model_folder, PROMPT_FORMAT_FILE)
    return read_versioned(path, PROMPT_FORMAT_VERSION) if path.is_file() else None
