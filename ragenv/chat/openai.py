"""Messages in the form of OpenAI's Chat Completions, for chat templates, APIs and reward functions."""

import itertools
import json
import threading
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache, cached

from ragenv.chat import calls
from ragenv.chat.message import Content, Message
from ragenv.images import Image, data_url

_LARGEST_PNG = 1 << 20  # In characters. Some providers take 5 MB for an image.
_JPEG_QUALITY = 90
_KEPT_CHARACTERS = 1 << 28


def as_openai(messages: Sequence[Message], arguments_as_text: bool = True) -> list[dict[str, Any]]:
    """Each result names the call that it answers. A malformed call is left out of `tool_calls`."""
    chat = []
    unanswered: list[dict[str, Any] | None] = []
    for index, message in enumerate(messages):
        entry: dict[str, Any] = {"role": message.role, "content": as_content(message.content)}
        if message.calls:
            # Some servers insist on an id of nine letters or digits.
            unanswered = [
                _tool_call(action, f"c{index:04d}{number:04d}", arguments_as_text)
                for number, action in enumerate(message.calls)
            ]
            if any(unanswered):
                entry["tool_calls"] = list(filter(None, unanswered))
        elif message.role == "tool" and unanswered and (call := unanswered.pop(0)):
            entry |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        chat.append(entry)
    return chat


def as_content(content: Content) -> str | list[dict[str, Any]]:
    """A message's content: its text, or a list of parts if it has images."""
    texts = [part for part in content if isinstance(part, str)]
    if len(texts) == len(content):
        return "".join(texts)
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": _url_of(part)}}
        for part in content
        if isinstance(part, Image) or part.strip()  # Some providers refuse a blank text.
    ]


def with_images_after_results(messages: Sequence[Message]) -> list[Message]:
    """In OpenAI's API a tool's result is only text. So a user's message after the results shows
    their images, and each leaves a number in its place."""
    chat: list[Message] = []
    for is_result, run in itertools.groupby(messages, key=lambda each: each.role == "tool"):
        if not is_result:
            chat += run
            continue
        moved: list[str | Image] = []
        for result in run:
            text = ""
            for part in result.content:
                if isinstance(part, Image):
                    number = len(moved) // 2 + 1
                    moved += [f"Image {number} from the tool:", part]
                    text += f"[Image {number} is in the next message.]"
                else:
                    text += part
            chat.append(Message.of("tool", text))
        if moved:
            chat.append(Message("user", tuple(moved)))
    return chat


@cached(LRUCache(_KEPT_CHARACTERS, getsizeof=len), key=repr, lock=threading.Lock())
def _url_of(image: Image) -> str:
    """A PNG file, or for a large photo a JPEG file. The latest are kept for the next turns."""
    picture = image.to_pillow()
    url = data_url(picture, "png", compress_level=3)
    if len(url) > _LARGEST_PNG:
        url = min(url, data_url(picture, "jpeg", quality=_JPEG_QUALITY), key=len)
    return url


def _tool_call(action: str, call_id: str, arguments_as_text: bool) -> dict[str, Any] | None:
    if not calls.is_well_formed(action):
        return None
    name, arguments = calls.read_call(action)
    given = json.dumps(arguments, ensure_ascii=False) if arguments_as_text else arguments
    function = {"name": name, "arguments": given}
    return {"id": call_id, "type": "function", "function": function}
