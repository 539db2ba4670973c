"""Reads users' text files as editors really save them."""

import codecs
from pathlib import Path

from ragenv.errors import UsageError

MAX_BYTES = 64 << 20


def read_text(path: Path) -> str:
    """The file's text with `\\n` line ends. Takes UTF-8, marked UTF-16, and else Windows-1252."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UsageError(f"{path} is not a text file. Save it as UTF-8.")
