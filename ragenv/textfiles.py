"""Reads users' text files as editors really save them, and writes whole ones."""

import codecs
import gzip
import zlib
from pathlib import Path

from ragenv.errors import UsageError

MAX_BYTES = 64 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text with `\\n` line ends. Takes UTF-8, marked UTF-16, and else Windows-1252."""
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
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UsageError(f"{path} is not a text file. Save it as UTF-8.")


def write_text(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, and never a part of either."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
