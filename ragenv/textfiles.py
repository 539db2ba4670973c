"""Reads users' text files as editors really save them, and writes whole ones."""

import gzip
import zlib
from pathlib import Path

import charset_normalizer

from ragenv.errors import UsageError

MAX_BYTES = 64 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The text of a plain or gzipped file, with `\\n` line ends."""
    data = _read_bytes(path, max_bytes)
    # The first encoding that fits must win: a model's output is UTF-8, however garbled it looks.
    # So the library gets no sample to judge, and does not follow a "charset=" inside the text.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise UsageError(f"{path} is not a text file. Save it as UTF-8.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, max_bytes: int) -> bytearray:
    data = bytearray()
    try:
        with path.expanduser().open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
            while len(data) <= max_bytes and (chunk := stream.read(_CHUNK)):
                data += chunk
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}.") from error
    if len(data) > max_bytes:
        raise UsageError(f"{path} is larger than {max_bytes >> 20} MiB.")
    return data


def write_text(path: Path, text: str) -> None:
    """Write atomically: a reader finds the old file or the new one, never a part of either."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
