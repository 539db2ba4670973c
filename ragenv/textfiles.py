"""Reads users' text files as editors really save them, and writes whole ones."""

import contextlib
import functools
import gzip
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from ragenv.errors import UsageError

logger = logging.getLogger(__name__)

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
    if match.encoding == "cp1252":
        _warn_of_encoding(path)
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


@functools.cache
def _warn_of_encoding(path: Path) -> None:
    logger.warning(
        "%s is not UTF-8, and was read as Windows-1252 (cp1252). If it is in another encoding, or "
        "mixes two, its accents and symbols are now wrong. Save it as UTF-8.",
        path,
    )


def too_large(path: Path, max_bytes: int) -> UsageError:
    return UsageError(f"{path} is larger than {max_bytes >> 20:,} MiB.")


def check_size(path: Path, max_bytes: int) -> None:
    """A file that is not there passes, and is left for its reader to report."""
    with contextlib.suppress(OSError):
        if path.expanduser().stat().st_size > max_bytes:
            raise too_large(path, max_bytes)


def _read_bytes(path: Path, max_bytes: int) -> bytearray:
    data = bytearray()
    check_size(path, max_bytes)
    try:
        with path.expanduser().open("rb") as file:
            is_gzipped = file.peek(2)[:2] == _GZIP_MAGIC
            stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
            if is_gzipped and file.seekable():  # Measured first, without keeping what is unpacked.
                while stream.read(_CHUNK):
                    if stream.tell() > max_bytes:
                        raise too_large(path, max_bytes)
                stream.seek(0)
            while len(data) <= max_bytes and (chunk := stream.read(_CHUNK)):
                data += chunk
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}.") from error
    if len(data) > max_bytes:  # A pipe has no size to ask for.
        raise too_large(path, max_bytes)
    return data


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that then replaces `path`. A reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield draft
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds `path` to an error such as a full disk, which the system reports without one."""
    try:
        yield
    except OSError as error:
        names_a_file = error.filename and not str(error.filename).endswith(".partial")
        if names_a_file or error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
