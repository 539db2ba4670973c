"""How images take their place among a prompt's ids.

While a chat is laid out as text, each image is one character, `IMAGE_MARK`. The chat template writes one
placeholder token for it. That token is then expanded to all the ids that the model has for the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ragenv.chat.message import ChatRefused, Ids, Message, PlacedImage, Prompt
from ragenv.images import Image
from ragenv.user.code import warn_once

IMAGE_MARK = "\ufdd1"  # A Unicode noncharacter. `with_marks` removes any that a text holds.

UNSEEN_IMAGE = "[image, which cannot be shown as text]"
"""Stands for an image in a tool's result, for a model that reads only text."""

ROLES_WITH_IMAGES = ("user", "tool")


class ImageTokens(Protocol):
    """What the renderer must know about a model's way with images."""

    @property
    def reserved_ids(self) -> Ids:
        """The placeholder of an image, and then any others, such as a video's.

        No text is ever encoded as one of these.
        """
        ...

    def expand(self, image: Image) -> Ids:
        """The ids that replace the image's placeholder. Raises `ImageRefused` if there are none."""
        ...


@dataclass(frozen=True)
class TextOnly:
    """The `ImageTokens` of a model that cannot be shown images."""

    reason: str = "The chat holds an image, and the context manager was given no image_tokens."
    reserved_ids: Ids = ()

    def expand(self, image: Image) -> Ids:
        raise ChatRefused(self.reason)


def with_marks(message: Message) -> Message:
    """The message with a mark in its text for each image, and with no other mark."""
    text = "".join(
        IMAGE_MARK if isinstance(part, Image) else part.replace(IMAGE_MARK, "")
        for part in message.parts
        if isinstance(part, (str, Image))
    )
    return Message.of(message.role, text, message.calls)._replace(ids=message.ids)


def with_notes_for_images(message: Message) -> Message:
    """A tool's result for a model that reads only text. Any other message stays as it is."""
    if message.role != "tool" or not message.images:
        return message
    warn_once(
        "A tool returned an image, and the model reads only text. It is shown a note instead."
    )
    parts = (UNSEEN_IMAGE if isinstance(part, Image) else part for part in message.parts)
    return message._replace(parts=tuple(parts))


def with_content_parts(message: dict[str, Any], always: bool) -> dict[str, Any]:
    """A message for a chat template. If it has marks, or `always`, its content is a list of parts."""
    text = message["content"]
    # A mark in another role stays text. To remove it now could join the halves of a control token.
    if message["role"] not in ROLES_WITH_IMAGES or IMAGE_MARK not in text:
        return message | {"content": [{"type": "text", "text": text}] if always else text}
    first, *later = text.split(IMAGE_MARK)
    parts = [{"type": "text", "text": first}] if first else []
    for piece in later:  # Even an empty text is kept: a message that is left open must end in one.
        parts += [{"type": "image"}, {"type": "text", "text": piece}]
    return message | {"content": parts}


def expanded(prompt: Prompt, start: Prompt, images: Sequence[Image], tokens: ImageTokens) -> Prompt:
    """`prompt` with its placeholders expanded. It begins with `start`, which is expanded already.

    `images` are those that follow `start`, in order.
    """
    later = range(len(start.ids), len(prompt.ids))
    places = [place for place in later if prompt.ids[place] == tokens.reserved_ids[0]]
    if len(places) != len(images):
        raise ChatRefused(
            f"The prompt has places for {len(places)} images, and the chat has {len(images)}. An "
            "image must be in a message of the user or of a tool, and the chat template must show "
            "it. Spliced observations and context.turn_separator leave it no place."
        )
    ids: Ids = ()
    placed, observed, copied = list(start.images), prompt.observed, 0
    for place, image in zip(places, images, strict=True):
        own_ids = tokens.expand(image)
        ids += prompt.ids[copied:place]
        placed.append(PlacedImage(image, len(ids), len(ids) + len(own_ids)))
        ids += own_ids
        copied = place + 1
        if place >= len(prompt.ids) - prompt.observed:
            observed += len(own_ids) - 1
    return Prompt(ids + prompt.ids[copied:], False, observed, tuple(placed))
