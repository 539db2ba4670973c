"""The Gymnasium spaces of observations, and the shared memory that vector environments need for text."""

import ctypes
import multiprocessing
import string
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Text
from gymnasium.vector.utils import (
    create_shared_memory,
    read_from_shared_memory,
    write_to_shared_memory,
)

_SHARED_BYTES = 1 << 18


class TextSpace(Text):
    """Every string. Gymnasium's `Text` rejects spaces, the empty string and symbols such as `√`.

    Samples are short and printable, which is all that checkers need.
    """

    def __init__(self, seed: int | None = None) -> None:
        charset = string.ascii_letters + string.digits + string.punctuation + " "
        super().__init__(max_length=16, min_length=0, charset=charset, seed=seed)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "TextSpace()"


class _AnyImage(Space[Any]):
    """RGB arrays of every size."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.shape[2:] == (3,)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return self.np_random.integers(0, 256, (8, 8, 3), dtype=np.uint8)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AnyImage)


def image_space(shape: tuple[int, int] | None = None) -> Dict:
    """The space of observations that are a text and an image, with this height and width or any."""
    image = Box(0, 255, (*shape, 3), np.uint8) if shape else _AnyImage()
    return Dict(text=TextSpace(), image=image)


class TextOrImages(Space[Any]):
    """Observations that are text, or a text with a list of images."""

    def contains(self, x: Any) -> bool:
        if not isinstance(x, dict) or x.keys() != {"text", "image"}:
            return isinstance(x, str)
        return isinstance(x["text"], str) and all(map(_AnyImage().contains, x["image"]))

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return TextSpace(int(self.np_random.integers(1 << 31))).sample()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TextOrImages)


class _SharedTexts:
    """One text per environment of an `AsyncVectorEnv`.

    Gymnasium reads shared memory once, expects a live view, and hands out deep copies of it.
    """

    def __init__(self, count: int, context: Any) -> None:
        self._buffers = [context.RawArray(ctypes.c_char, _SHARED_BYTES) for _ in range(count)]
        self._lengths = context.RawArray(ctypes.c_int, count)

    def __setitem__(self, index: int, text: str) -> None:
        data = text.encode(errors="surrogatepass")
        if len(data) > _SHARED_BYTES:
            raise ValueError(f"Observations over {_SHARED_BYTES} bytes need shared_memory=False.")
        self._buffers[index][: len(data)] = data
        self._lengths[index] = len(data)

    def __getitem__(self, index: int) -> str:
        return bytes(self._buffers[index][: self._lengths[index]]).decode(errors="surrogatepass")

    def __len__(self) -> int:
        return len(self._buffers)

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))

    def __deepcopy__(self, memo: object) -> tuple[str, ...]:
        return tuple(self)


@create_shared_memory.register(TextSpace)
def _create(space: TextSpace, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return _SharedTexts(n, ctx)


@read_from_shared_memory.register(TextSpace)
def _read(space: TextSpace, shared_memory: _SharedTexts, n: int = 1) -> Any:
    return shared_memory


@write_to_shared_memory.register(TextSpace)
def _write(space: TextSpace, index: int, value: str, shared_memory: _SharedTexts) -> None:
    shared_memory[index] = value
