"""Reads the images that a dataset's cell holds or names.

Each image is checked and hashed when the dataset is read, and is decoded only when its task is played.
Nothing is downloaded. A file is read only if it lies in the dataset's folder, or in one that the user
has named, so a stranger's dataset cannot reach the user's other pictures.
"""

import ast
import base64
import contextlib
import functools
import hashlib
import os
import re
import unicodedata
import warnings
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ragenv.errors import UsageError, first_line
from ragenv.images import MAX_BYTES, Image, check_file, file_in_base64
from ragenv.tasks.tables import TableRow, structured

URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
IN_ARCHIVE = re.compile(r"zip://(?P<member>.+?)::(?P<archive>.+)")
"""How the `datasets` library names an image of a folder that is zipped."""

# Where Hugging Face, verl, Qwen, OpenAI, Anthropic and COCO put an image inside an object.
_FIELDS = ("bytes", "data", "base64", "image", "image_url", "url", "source", "path", "file_name")
# How the base64 of a PNG, JPEG, WEBP, GIF or BMP file starts.
_IN_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|UklGR...AFdFQl|R0lGOD|Qk.{6}AAAA)[A-Za-z0-9+/]{20}")

_decoded: weakref.WeakValueDictionary[str, Image] = weakref.WeakValueDictionary()
"""The episodes of a group share one decoding, which goes when the last of them does."""


class _OnDisk(NamedTuple):
    path: Path
    member: str | None = None
    """The image's name in the file, if that is a ZIP archive."""

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image that has been checked, and is not yet decoded."""

    id: str
    """A hash of the file's bytes. Its pixels would not do, as JPEG decoders round differently."""
    kind: str
    """The format, such as `png`."""
    pixel_count: int
    source: bytes | str | _OnDisk = field(repr=False, compare=False)
    """The file's bytes, their base64, or its place."""

    def read(self) -> bytes:
        data = _bytes_of(self.source)
        if isinstance(self.source, _OnDisk) and _hash(data) != self.id:
            raise UsageError(f"{self.source} has changed since this process read the dataset.")
        return data

    def decode(self) -> Image:
        if (image := _decoded.get(self.id)) is None:
            image = _decoded[self.id] = Image.decode(self.read())
        return image


class ImageReader:
    """Reads the images of one dataset. They may lie in its own folder, or in `folder`."""

    def __init__(self, folder: str | None = None) -> None:
        self._named = (Path(folder).expanduser(),) if folder else ()
        if self._named and not self._named[0].is_dir():
            raise UsageError(f"options.image_folder={folder} is not a folder.")
        self._known: dict[_OnDisk | str, ImageFile] = {}
        """By place and by id, as many rows may ask about one image."""

    def in_columns(self, row: TableRow, columns: Sequence[str]) -> list[ImageFile]:
        """The images in those cells of the row, in order."""
        cells = (row.find(column) for column in columns)
        return [self.read(source, row) for cell in cells for source in sources_in(cell)]

    def read(self, source: Any, row: TableRow) -> ImageFile:
        """`source` is one of those that `sources_in` gives."""
        try:
            if is_embedded(source):
                return self._checked(source)
            if not isinstance(source, str):
                raise UsageError(
                    f"An image must be a path, a file's bytes or their base64, not {source!r:.80}."
                )
            zipped = IN_ARCHIVE.fullmatch(source)
            member, name = zipped.groups() if zipped else (None, source)
            if (place := _OnDisk(self.locate(name, row), member)) not in self._known:
                self._known[place] = self._checked(place)
            return self._known[place]
        except UsageError as error:
            raise UsageError(f"{row.place}: {error}") from None

    def locate(self, name: str, row: TableRow) -> Path:
        """The file of that name. With all links followed, it must lie in one of the folders."""
        if URL.match(name):
            raise UsageError(
                f"The image {name:.200} is a URL, and ragenv downloads no images. Save them beside "
                "the dataset, and give their paths."
            )
        folders = [_real(folder) for folder in (*self._named, *row.folders)]
        bases = folders[: len(self._named) + 1]
        paths = [_real(base / spelling) for base in bases for spelling in _spellings(name)]
        allowed = [path for path in paths if any(map(path.is_relative_to, folders))]
        if found := next(filter(os.path.isfile, allowed), None):
            return found
        where = " or ".join(map(str, bases))
        problem = "is not in" if allowed else "lies outside"
        raise UsageError(
            f"The image {name:.200} {problem} {where}. If the images are in another folder, name "
            "it with options.image_folder."
        )

    def _checked(self, source: bytes | str | _OnDisk) -> ImageFile:
        data = _bytes_of(source)
        if (id := _hash(data)) not in self._known:
            try:
                kind, (width, height) = check_file(data)
            except UsageError as error:
                name = f" It is {source}." if isinstance(source, _OnDisk) else ""
                raise UsageError(f"{str(error).removesuffix('.')}.{name}") from None
            self._known[id] = ImageFile(id, kind, width * height, source)
        return self._known[id]


def sources_in(cell: Any) -> Iterator[Any]:
    """The path, the bytes or the base64 of each image in a cell, or in a part of a message."""
    value = _unpacked(cell)
    if isinstance(value, dict):
        inner = next((value[name] for name in _FIELDS if value.get(name)), None)
        if inner is not None:
            yield from sources_in(inner)
        elif any(item for name, item in value.items() if name not in ("type", "index")):
            yield value
    elif isinstance(value, list):
        for item in value:
            yield from [item] if isinstance(item, list) else sources_in(item)
    elif isinstance(value, str):
        yield from filter(None, [value.strip()])
    elif value is not None:
        yield value


def is_embedded(source: Any) -> bool:
    """Whether it is a file's content, and not its name."""
    if isinstance(source, str):
        return source[:5].lower() == "data:" or bool(_IN_BASE64.match(source))
    return isinstance(source, bytes)


def starts_as_image(source: Any) -> bool:
    """Whether it is the content of an image's file, and not of a sound's, for instance."""
    text = base64.b64encode(source[:48]).decode() if isinstance(source, bytes) else source
    return isinstance(text, str) and bool(text.startswith("data:image/") or _IN_BASE64.match(text))


def _unpacked(cell: Any) -> Any:
    """In a CSV file, a list or an object is JSON, or else Python's notation, as pandas writes it."""
    value = structured(cell)
    if isinstance(value, str) and value.startswith(("['", "[{'", "{'", "b'", 'b"')):
        errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value)
    return value


def _spellings(name: str) -> list[Path]:
    """The paths that a name may mean. It may be a `file:` URL, or come from Windows or macOS."""
    if name[:7].lower() == "file://":
        names = [name[7:], unquote(name[7:])]
    else:
        names = [os.path.expanduser(name), name.replace("\\", "/")]  # noqa: PTH111 - It never raises.
    names += [unicodedata.normalize(form, names[-1]) for form in ("NFC", "NFD")]
    return [Path(each) for each in dict.fromkeys(names)]


def _real(path: Path) -> Path:
    try:
        return Path(os.path.realpath(path))
    except ValueError:  # It has a character that no file's name has.
        raise UsageError(f"{str(path)!a:.200} is not a path.") from None


def _bytes_of(source: bytes | str | _OnDisk) -> bytes:
    """Of a file that is over the limit, only enough is read to show that."""
    if not isinstance(source, _OnDisk):
        return source if isinstance(source, bytes) else file_in_base64(source)
    try:
        path, member = source
        with (
            _archive(path, path.stat().st_mtime_ns).open(member)
            if member
            else path.open("rb") as file
        ):
            return file.read(MAX_BYTES + 1)
    except (OSError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"Cannot read {source}: {cause}.") from error


@functools.lru_cache(maxsize=16)
def _archive(path: Path, stamp: int) -> zipfile.ZipFile:
    """It stays open, as its list of files takes long to read. With a new `stamp`, it is opened anew."""
    return zipfile.ZipFile(path)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
