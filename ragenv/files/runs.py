"""The files of a run folder that are read without the trainer."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ragenv.errors import UsageError, check_format_version
from ragenv.files.migrations import upgrade
from ragenv.files.text import read_text, write_text, writing

PROMPT_FORMAT_FILE = "ragenv_prompt.json"
BASELINES_FILE = "baselines.json"
METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
TEST_FOLDER = "test"
"""In a run's folder, the evaluation of its last model on test tasks."""
VOCABULARY_FILE = "vocabulary.json"
TASKS_CHANGED = "tasks_changed"
"""The kind of warning after which a run's results cannot be compared with its earlier ones."""
MACHINE_SETTINGS = (
    r"cluster\..+|sampler\.(?!staleness).+|model\.device"
    r"|update\.(micro_batch_tokens|recompute_activations|offload)"
)
"""A pattern for the settings that say where and how a run computes. They change only its rounding."""
STORAGE_SETTINGS = r"(checkpoints|wandb)\..+|saved_groups"
"""A pattern for the settings that say what a run saves and logs."""

_MAX_BYTES = 1 << 32
# Byte-level BPE writes a printable byte as itself, and the others in order from U+0100.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_OF = {256 + number: byte for number, byte in enumerate(_UNPRINTABLE)}


def is_run_folder(path: Path) -> bool:
    """Whether it is a run's folder, and not a model's."""
    return (path / "config.yaml").is_file() and not (path / "config.json").exists()


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects in a JSONL log. A missing log has none, and its last line may be half written."""
    if not path.exists():
        return []
    *lines, unfinished = read_text(path, _MAX_BYTES).split("\n")
    records = []
    for number, line in enumerate([*lines, unfinished], start=1):
        try:
            if line.strip():
                records.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            if number <= len(lines):
                raise UsageError(f"{path}, line {number} is not a JSON object.") from None
    return records


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_lines(folder / METRICS_FILE)


def tasks_have_changed(folder: Path) -> bool:
    return any(each.get("kind") == TASKS_CHANGED for each in read_lines(folder / "warnings.jsonl"))


def write_vocabulary(folder: Path, tokenizer: Any) -> None:
    """The text of each id, so that episodes can be shown token by token without the tokenizer."""
    if not (folder / VOCABULARY_FILE).exists():
        # Each id is decoded after a letter, since SentencePiece drops a space at the start.
        letter = tokenizer.encode("a", add_special_tokens=False)
        pairs = [letter, *([*letter, id] for id in range(len(tokenizer)))]
        start, *texts = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        texts = [text.removeprefix(start) for text in texts]
        for id, text in enumerate(texts):
            if "\ufffd" in text:
                texts[id] = _partial_text(tokenizer.convert_ids_to_tokens(id))
        write_text(folder / VOCABULARY_FILE, json.dumps(texts))


def _partial_text(token: str) -> str:
    """A token that holds part of a character. Its stray bytes become lone surrogates."""
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(byte[1]).decode(errors="surrogateescape")
    try:
        return token.translate(_BYTE_OF).encode("latin-1").decode(errors="surrogateescape")
    except UnicodeEncodeError:
        return token


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    """Add a record to a JSONL log. A last line that was never finished is dropped first."""
    with writing(path), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            *_, last = (data := path.read_bytes()).rpartition(b"\n")
            try:
                dict(json.loads(last))  # `read_lines` keeps a line that lacks only its end.
                file.write(b"\n")
            except (ValueError, TypeError):
                file.truncate(len(data) - len(last))
        file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    stored = _read_object(path)
    check_format_version(stored.get("format_version"), version, path)
    return stored


def read_prompt_format(model_folder: str) -> dict[str, Any] | None:
    path = Path(model_folder, PROMPT_FORMAT_FILE)
    return read_stored_settings(path) if path.is_file() else None


def read_stored_settings(path: Path) -> dict[str, Any]:
    """The settings in a JSON file that this release or an earlier one wrote, in today's format."""
    return upgrade(_read_object(path), path)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object: {error}") from None


def folder_name(*words: object) -> str:
    """The words as the name of one folder: `a/b` and `0` give `a_b-0`."""
    return "-".join(re.sub(r"[^\w.+-]", "_", str(word)) for word in words)
