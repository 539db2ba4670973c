"""Finds the columns of a dataset that hold its images.

A name is not enough, since `image` may name a Docker image and `file_name` a program. The cells decide.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ragenv.errors import UsageError
from ragenv.tasks.image_files import (
    IN_ARCHIVE,
    URL,
    ImageReader,
    is_embedded,
    sources_in,
    starts_as_image,
)
from ragenv.tasks.sheets import folded
from ragenv.tasks.tables import TableRow

_USUAL = re.compile(r"(decoded)?(image|img|photo|picture)(path|file|filename|url)?s?|filenames?")
_NUMBERED = re.compile(r"image(\d+)")
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif)($|\?|::)", re.IGNORECASE)
# ragenv reads none of these. Under a name such as `image` they are still meant to be shown.
_OTHER_SUFFIX = re.compile(
    r"\.(svg|pdf|dcm|nii|np[yz]|jp2|heif|p[pgb]m|exr)(\.gz)?$", re.IGNORECASE
)
_SAMPLE_ROWS = 50


def image_columns(
    rows: Sequence[TableRow], free: Sequence[str], reader: ImageReader
) -> tuple[tuple[str, ...], list[str]]:
    """Among the `free` columns: those of images with a usual name, and any that leave it in doubt.

    Columns such as image_1 and image_2 belong together. Any other two are in doubt.
    """
    usual, others = [], []
    for name in free:
        if _USUAL.fullmatch(folded(name)) or _NUMBERED.fullmatch(folded(name)):
            is_meant = any(_may_be_image(source, row, name) for source, row in _sources(rows, name))
            if is_meant or _names_a_file(rows, name, reader):
                usual.append(name)
        elif any(_is_image(*found, reader) for found in _sources(_sample(rows), name)):
            others.append(name)
    # Beside the image itself, a dataset often keeps the name or the address that it once had.
    embedded = [name for name in usual if is_embedded(next(_sources(rows, name))[0])]
    usual = embedded or usual
    numbers = {name: int(it[1]) for name in usual if (it := _NUMBERED.fullmatch(folded(name)))}
    if others or (len(usual) > 1 and len(numbers) < len(usual)):
        return (), usual + others
    return tuple(sorted(usual, key=lambda name: numbers.get(name, 0))), []


def _sample(rows: Sequence[TableRow]) -> Sequence[TableRow]:
    return rows[:: max(1, len(rows) // _SAMPLE_ROWS)]


def _sources(rows: Sequence[TableRow], column: str) -> Iterator[tuple[Any, TableRow]]:
    """The first entry of each cell that has one."""
    for row in rows:
        for source in itertools.islice(sources_in(row.find(column)), 1):
            yield source, row


def _may_be_image(source: Any, row: TableRow, column: str) -> bool:
    """Whether it is meant as an image, even if it cannot be read. A list may be a row of pixels."""
    if not isinstance(source, str):
        return isinstance(source, bytes | list)
    cell = row.find(column)
    first = cell[0] if isinstance(cell, list) else cell
    if isinstance(first, dict) and first.keys() == {"bytes", "path"}:
        return True
    if is_embedded(source) or _SUFFIX.search(source):
        return True
    is_address = URL.match(source) and source[:4].lower() == "http"
    return bool(is_address or _OTHER_SUFFIX.search(source)) and not folded(column).startswith(
        "file"
    )


def _names_a_file(rows: Sequence[TableRow], column: str, reader: ImageReader) -> bool:
    """Whether the column's first entry names an image's file, as `scans/1` does `scans/1.png`."""
    for source, row in itertools.islice(_sources(rows, column), 1):
        for suffix in ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG"):
            with contextlib.suppress(UsageError):
                return bool(reader.read(f"{source}{suffix}", row))
    return False


def _is_image(source: Any, row: TableRow, reader: ImageReader) -> bool:
    if not (isinstance(source, str) and _SUFFIX.search(source)):
        return starts_as_image(source)
    if IN_ARCHIVE.match(source):
        return True
    try:
        reader.locate(source, row)
    except UsageError:
        return False
    return True
