"""Reads users' text files as editors really save them, and writes whole ones."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

import webencodings

from ragenv.errors import UsageError

MAX_BYTES = 64 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The text of a plain or gzipped file, with `\\n` line ends.

    It must be in UTF-8, or in UTF-16 with a byte order mark.
    """
    data = _read_bytes(path, max_bytes)
    try:
        text = _with_newlines(webencodings.decode(data, "utf-8", errors="strict")[0])
    except UnicodeDecodeError as error:
        before = _with_newlines(error.object[: error.start].decode(error.encoding))
        raise _not_text(path, before, f"is not valid {error.encoding.upper()}") from None
    if "\0" in text:
        raise _not_text(path, text.partition("\0")[0], "has a NUL byte, so it is not a text file")
    return text


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(path: Path, text_before: str, cause: str) -> UsageError:
    line = text_before.count("\n") + 1
    return UsageError(f"{path}, line {line} {cause}. Save the file as UTF-8.")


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
