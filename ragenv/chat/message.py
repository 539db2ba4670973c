"""A message, the chat that asks a model for its next reply, and that chat's prompt in token ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ragenv.errors import UsageError
from ragenv.images import Image

Ids = tuple[int, ...]

ToolChoice = Literal["auto", "none", "expected", "required"]
"""Whether a reply may call a tool. An `expected` call is an error if it is missing. A `required`
call cannot be missing, as the prompt holds its opening."""

CUT_MARK = "[...]"
"""Stands in for the part of a text that was left out."""


class Call(NamedTuple):
    """A tool call. Its `action` is JSON, unless the model wrote it wrongly."""

    action: str


Content = tuple[str | Image, ...]
"""Text and images, in the order in which they are read."""


class Message(NamedTuple):
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    parts: tuple[str | Image | Call, ...]
    ids: Ids | None = None
    """What the model sampled, if it wrote this message. The text then spells out the calls too."""

    @classmethod
    def of(cls, role: str, text: str, calls: Iterable[str] = ()) -> "Message":
        return cls(role, (text, *map(Call, calls)))

    @property
    def text(self) -> str:
        return "".join([part for part in self.parts if isinstance(part, str)])

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple([part for part in self.parts if isinstance(part, Image)])

    @property
    def content(self) -> Content:
        return tuple([part for part in self.parts if not isinstance(part, Call)])

    @property
    def transcript(self) -> str:
        """The text, with each image's name in its place. Records and people get this, models never."""
        return "".join(map(str, self.content))

    @property
    def calls(self) -> tuple[str, ...]:
        return tuple([part.action for part in self.parts if isinstance(part, Call)])

    def blanked(self) -> "Message":
        """The message with a grey image in the place of each of its own."""
        parts = (part.blanked() if isinstance(part, Image) else part for part in self.parts)
        return self._replace(parts=tuple(parts))


def images_in(messages: Iterable[Message]) -> tuple[Image, ...]:
    return tuple([part for each in messages for part in each.parts if isinstance(part, Image)])


def as_lines(pieces: Iterable[str | Image | Content]) -> Content:
    """The pieces with a line break between each two. The result starts with a text, which may be empty.

    For example, "a", "b", an image and "c" give ("a\\nb\\n", image, "\\nc").
    """
    content: list[str | Image] = []
    text = separator = ""
    for piece in pieces:
        text += separator
        separator = "\n"
        for part in piece if isinstance(piece, tuple) else (piece,):
            if isinstance(part, str):
                text += part
            else:
                content += [text, part]
                text = ""
    return (*content, text)


def shown_with(text: str, images: tuple[Image, ...]) -> Content:
    """An observation as a model is shown it: the text, and then each image on a line of its own."""
    return as_lines(filter(None, [text, *images])) if images else (text,)


class PlacedImage(NamedTuple):
    """An image, and the ids `start` to `stop` that stand for it in a sequence."""

    image: Image
    start: int
    stop: int

    def moved(self, distance: int) -> "PlacedImage":
        return PlacedImage(self.image, self.start + distance, self.stop + distance)


PlacedImages = tuple[PlacedImage, ...]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A turn's prompt, stored so that an episode's size grows with its tokens and no faster."""

    ids: Ids
    continues: bool
    """Whether the previous turn's whole prompt and reply come before `ids`."""
    observed: int
    """How many ids at the end are new to this turn. The system message is never among them."""
    images: PlacedImages = ()
    """The images among `ids`."""

    def followed_by(self, ids: Ids) -> "Prompt":
        return Prompt(self.ids + ids, self.continues, self.observed + len(ids), self.images)

    def without_first(self, count: int) -> "Prompt":
        """The prompt without its first `count` ids. An image that would be cut is dropped whole."""
        count = next((each.stop for each in self.images if each.start < count < each.stop), count)
        ids = self.ids[count:]
        images = tuple(each.moved(-count) for each in self.images if each.start >= count)
        return Prompt(ids, False, min(self.observed, len(ids)), images)


NO_PROMPT = Prompt((), continues=False, observed=0)


class Earlier(NamedTuple):
    """An earlier turn, with which a chat starts."""

    prompt: Prompt
    """The turn's whole prompt, followed by its reply."""
    message_count: int
    """How many of the chat's messages that stands for."""


class Chat(NamedTuple):
    """All that a model is told when it is asked for one reply."""

    messages: tuple[Message, ...]
    tools: tuple[str, ...] | None = None
    """Each tool's schema, as JSON. None if the model is to be told nothing about tools."""
    tool_choice: ToolChoice = "auto"
    seed: int = 0
    earlier: Earlier | None = None
    actions: tuple[str, ...] | None = None
    """The listed actions, to which `context.restrict_actions` holds the reply."""
    max_actions: int = 1
    """How many of them such a reply may have."""
    required_tool: str | None = None
    """The tool that a `required` call must be for."""
    one_call: bool = False
    """Whether the reply ends after its first call."""
    max_tokens: int | None = None
    """A limit on the reply, which applies if it is below `context.max_reply_tokens`."""
    stop_strings: tuple[str, ...] = ()
    prefill: str = ""
    """Text that the reply goes on from."""
    asks_for_summary: bool = False
    """Whether the reply is a summary. That is plain text, and only `max_tokens` limits it."""


class ChatRefused(UsageError):
    """The model cannot be given this chat, for instance because its template rejects a message."""


class ImageRefused(ChatRefused):
    """The model sees images but cannot take this one, for instance because it is too narrow."""


class ContextFull(Exception):
    """The prompt leaves the model no room for a reply."""
