"""Reads a message's content, in the form of any of the three APIs: text, or parts of text and images."""

import hashlib
import weakref
from typing import Annotated, Any

from pydantic import PlainValidator

from ragenv.chat.message import Content
from ragenv.images import Image

_TEXT_PARTS = ("text", "input_text", "output_text")
_DATA_URL = "data:image/png;base64,..."
_IMAGE_PARTS = {
    "image_url": f'"image_url": {{"url": "{_DATA_URL}"}}',
    "input_image": f'"image_url": "{_DATA_URL}"',
    "image": '"source": {"type": "base64", "media_type": "image/png", "data": "..."}',
}
"""The type of an image's part in each API, and the field that holds the image itself."""

# An agent sends its whole history with each call. An entry lasts as long as an episode has its image.
_decoded: weakref.WeakValueDictionary[bytes, Image] = weakref.WeakValueDictionary()


def _read_content(given: Any) -> Content:
    """Texts in a row are joined by line breaks. Nothing is put between a text and an image.

    The result starts and ends with a text, which may be empty.
    """
    if isinstance(given, str):
        return (given,)
    content: list[str | Image] = []
    texts: list[str] = []
    for part in map(_read_part, given if isinstance(given, list) else [given]):
        if isinstance(part, Image):
            content += ["\n".join(texts), part]
            texts = []
        elif part:
            texts.append(part)
    return (*content, "\n".join(texts))


MessageContent = Annotated[Content, PlainValidator(_read_content)]


def _read_part(part: Any) -> str | Image:
    kind = str(part.get("type")) if isinstance(part, dict) else type(part).__name__
    if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind not in _IMAGE_PARTS:
        raise ValueError(f"the model reads only text and images, and this is of the type {kind}")
    if (data := _image_data(part)) is None:
        raise ValueError(
            "this endpoint fetches no URL and holds no files. Send the image itself, as "
            + _IMAGE_PARTS[kind]
        )
    key = hashlib.sha256(data.encode(errors="replace")).digest()
    if (image := _decoded.get(key)) is None:
        image = _decoded[key] = Image.from_base64(data)
    return image


def _image_data(part: dict[str, Any]) -> str | None:
    """The base64 or the data URL in an image's part. None if it only says where the image is."""
    if part["type"] == "image":
        source = part.get("source")
        is_inline = isinstance(source, dict) and source.get("type") == "base64"
        data = part["source"].get("data") if is_inline else None
        return data if isinstance(data, str) else None
    url = part.get("image_url")
    url = url.get("url") if isinstance(url, dict) else url
    return url if isinstance(url, str) and url[:5].lower() == "data:" else None
