"""An image, as environments show it, models see it and episodes store it."""

import base64
import contextlib
import functools
import hashlib
import io
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import PIL.ExifTags
import PIL.Image
from numpy.typing import NDArray
from pydantic_core import core_schema

from ragenv.errors import UsageError, first_line

MAX_SIDE = 4096
"""The most pixels in an image's width, and in its height."""
MAX_BYTES = 32 << 20
"""The most bytes in an image's file."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MOST_UNPACKED_PIXELS = 1 << 16
# What makes a photo upright, for each orientation that its metadata can state.
_TO_UPRIGHT = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}

Pixels = NDArray[np.uint8]


class BadImageSize(UsageError):
    """An image has no pixels, or more than `MAX_SIDE` in a side."""


class Image:
    """RGB pixels that never change. Make one with `Image.of` or `Image.decode`.

    Images with the same pixels are equal, and share their memory. A large image keeps only its file,
    or else a PNG, since episodes hold many images and their pixels take far more memory.
    """

    __slots__ = ("__weakref__", "_content", "id", "size")
    id: str
    """A hash of the pixels."""
    size: tuple[int, int]
    """The width and the height."""
    _content: Pixels | bytes

    @staticmethod
    def of(value: object) -> "Image":
        """The image for an RGB array of bytes, or for one of Pillow's images."""
        if isinstance(value, Image):
            return value
        if isinstance(value, PIL.Image.Image):
            value = _as_displayed(value)
        return Image._with_pixels(_checked(value))

    @staticmethod
    def decode(data: bytes) -> "Image":
        """The image in a file's bytes. Its size is checked before it is unpacked."""
        _check_length(data)
        return Image.restore(data)

    @staticmethod
    def restore(data: bytes) -> "Image":
        """`decode` for a file that ragenv wrote. The PNG of a large array may be over `MAX_BYTES`."""
        with _opened(data) as opened:
            return Image._with_pixels(_as_displayed(opened), data)

    @staticmethod
    def _with_pixels(pixels: Pixels, file: bytes | None = None) -> "Image":
        digest = hashlib.sha256(b"%d,%d," % pixels.shape[:2])
        digest.update(np.ascontiguousarray(pixels).data)
        id = digest.hexdigest()[:16]
        if (image := _alive.get(id)) is None:
            image = Image()
            image.id, image.size = id, (pixels.shape[1], pixels.shape[0])
            if math.prod(image.size) > _MOST_UNPACKED_PIXELS:
                image._content = file or _as_png(pixels)
            else:
                image._content = pixels.copy()  # An environment may reuse its array.
                image._content.flags.writeable = False
            _alive[id] = image
        return image

    @staticmethod
    def from_base64(text: str) -> "Image":
        """The image in a file's base64, which may be in a `data:` URL and have line breaks."""
        return Image.decode(file_in_base64(text))

    @property
    def pixels(self) -> Pixels:
        """A read-only array of shape [height, width, 3]. A large image is decoded for it each time."""
        if not isinstance(content := self._content, bytes):
            return content
        with _opened(content) as opened:
            return _as_displayed(opened)

    def blanked(self) -> "Image":
        """A grey image of the same size."""
        return _grey(self.size)

    def to_pillow(self) -> PIL.Image.Image:
        return PIL.Image.fromarray(self.pixels)

    def to_base64(self) -> str:
        """The image as a file in base64: the file that it keeps, or else a PNG."""
        content = self._content
        return base64.b64encode(
            content if isinstance(content, bytes) else _as_png(content)
        ).decode()

    def __repr__(self) -> str:
        return f"[image {self.id}]"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        content = self._content
        return Image.restore if isinstance(content, bytes) else Image.of, (content,)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """A record names an image by its id. Pydantic's `context` is a dict of the images by id."""
        return core_schema.with_info_plain_validator_function(
            lambda id, info: info.context[id],
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda image, info: info.context.setdefault(image.id, image).id, info_arg=True
            ),
        )


_alive: weakref.WeakValueDictionary[str, Image] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=64)
def _grey(size: tuple[int, int]) -> Image:
    return Image.of(PIL.Image.new("RGB", size, (128, 128, 128)))


def _as_png(pixels: Pixels) -> bytes:
    return _saved(PIL.Image.fromarray(pixels), "png", compress_level=3)


def data_url(image: PIL.Image.Image, kind: str, **options: Any) -> str:
    """A `data:` URL that holds the image as a `png` or `jpeg` file. `options` are Pillow's."""
    return file_as_data_url(_saved(image, kind, **options), kind)


def file_as_data_url(file: bytes, kind: str) -> str:
    """A `data:` URL that holds this file, whose format is `kind`."""
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"


def _saved(image: PIL.Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def with_image_names(text: str, images: Iterable[Image]) -> str:
    """`text`, and then a line such as `[image 1f3a9c0b7d2e4a65]` for each image."""
    return "\n".join(filter(None, [text, *map(repr, images)]))


def is_image(value: object) -> bool:
    """Whether `value` is of a kind that `Image.of` takes."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype == np.uint8 and value.shape[2:] == (3,))
    return isinstance(value, Image | PIL.Image.Image)


def file_in_base64(text: str) -> bytes:
    """The bytes of a file in base64, which may be in a `data:` URL and have line breaks."""
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise UsageError(f"The image's data is not base64: {error}.") from None


def check_file(data: bytes) -> tuple[str, tuple[int, int]]:
    """The format and the size of a file. It refuses what `Image.decode` does, in less time."""
    _check_length(data)
    with _opened(data) as image:
        kind, size = "jpeg" if image.format == "MPO" else str(image.format).lower(), image.size
        _check_size(*size)
        if kind == "png":
            image.verify()  # Each of its parts has a checksum.
        else:
            image.draft(None, (1, 1))  # A JPEG file is then decoded at an eighth of its size.
            image.load()
    return kind, size


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    """The file, with only its header read. Any damage that is found later is a `UsageError` too."""
    try:
        yield PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    except UsageError:
        raise
    except PIL.UnidentifiedImageError:
        raise UsageError(f"The image is in none of these formats: {', '.join(FORMATS)}.") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise UsageError(f"The image is far over {MAX_SIDE} pixels a side.") from None
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises each for damaged files.
        raise UsageError(f"The image is damaged: {first_line(error)}") from error


def _check_length(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise UsageError(f"The image's file is over the limit of {MAX_BYTES >> 20} MiB.")


def _check_size(width: int, height: int) -> None:
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise BadImageSize(
            f"An image may have 1 to {MAX_SIDE} pixels a side, and this one has {width} x {height}."
        )


def _checked(value: object) -> Pixels:
    if not isinstance(value, np.ndarray):
        found = type(value).__name__
    elif not is_image(value):
        found = f"an array of {value.dtype} with the shape {value.shape}"
    else:
        _check_size(value.shape[1], value.shape[0])
        return value
    raise UsageError(
        "An image must be an array of uint8 with the shape (height, width, 3), or one of Pillow's "
        f"images, and not {found}."
    )


def _as_displayed(image: PIL.Image.Image) -> Pixels:
    """The pixels that a viewer shows: a photo is upright, and what is transparent is white."""
    _check_size(*image.size)
    image.load()
    # Pillow's `exif_transpose` writes all the metadata anew, and fails on any odd value in it.
    orientation = image.getexif().get(PIL.ExifTags.Base.Orientation, 1)
    if orientation in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[orientation])
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip all that is above 255.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
