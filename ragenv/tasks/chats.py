"""Reads a chat from a dataset's cell, in OpenAI's form or in ShareGPT's."""

from collections.abc import Callable, Mapping
from typing import Any

from ragenv.chat.calls import write_call
from ragenv.chat.message import Message
from ragenv.errors import UsageError
from ragenv.tasks.tables import TableRow, structured

CHAT_COLUMNS = ("messages", "conversation", "conversations")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")

ImageAsText = Callable[[Mapping[str, Any]], str]
"""Gives the text that stands for a part of a message which is an image."""

_IMAGE_PARTS = ("image", "image_url", "input_image")
_OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function": "tool",
    "developer": "system",
}


def is_chat(value: Any) -> bool:
    messages = structured(value)
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def read_chat(value: Any, row: TableRow, image: ImageAsText | None = None) -> list[Message]:
    """`value` is one of `row`'s cells. Without `image`, a message that has an image is refused."""
    chat = _messages(value, row, image)
    if not any(message.role == "user" for message in chat):
        raise UsageError(f"{row.place}: the chat has no message from the user.")
    return chat


def skip_image(part: Mapping[str, Any]) -> str:
    """For a caller that looks only at a chat's words."""
    return ""


def before_reply(chat: list[Message]) -> list[Message]:
    """The chat without what the assistant did after the user's last message."""
    end = max(index for index, message in enumerate(chat) if message.role == "user") + 1
    return chat[:end] + [message for message in chat[end:] if message.role == "system"]


def gold_reply(value: Any, row: TableRow) -> str | None:
    """The assistant's last message, if `value` is a chat and the user says nothing after that."""
    for message in reversed(_messages(value, row, skip_image) if is_chat(value) else []):
        if message.role in ("user", "assistant"):
            return message.text if message.role == "assistant" else None
    return None


def _messages(value: Any, row: TableRow, image: ImageAsText | None) -> list[Message]:
    messages = structured(value)
    if not isinstance(messages, list):
        raise UsageError(f"{row.place}: a chat must be a list of messages, not {value!r:.120}.")
    chat = []
    for number, message in enumerate(messages, start=1):
        try:
            chat.append(_message(message, image))
        except UsageError:  # It names its row already.
            raise
        except ValueError as error:
            raise UsageError(f"{row.place}: message {number} {error}.") from None
    return chat


def _message(message: Any, image: ImageAsText | None) -> Message:
    role = message.get("role", message.get("from")) if isinstance(message, dict) else None
    if not isinstance(role, str):
        raise ValueError(f"has no role: {message!r:.120}")
    role = role.strip().lower()
    calls = tuple(map(_call, structured(message.get("tool_calls")) or ()))
    content = message.get("content", message.get("value"))
    text = "" if content is None and calls else _text(content, image)
    return Message.of(_OTHER_NAMES.get(role, role), text, calls)


def _text(content: Any, image: ImageAsText | None) -> str:
    parts = content if isinstance(content, list) else [content]
    if image:
        parts = [image(part) if _is_image(part) else part for part in parts]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"must have text as its content, not {content!r:.120}")
    return "".join(map(str, texts))


def _is_image(part: Any) -> bool:
    """Qwen's parts have no `type`."""
    if not isinstance(part, dict):
        return False
    return part["type"] in _IMAGE_PARTS if part.get("type") else bool(part.get("image"))


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"has a tool call with no name: {call!r:.120}")
    arguments = structured(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise ValueError(f"has a tool call whose arguments are no object: {arguments!r:.120}")
    # Parquet gives each call the arguments of all the others, as nulls.
    given = {key: value for key, value in arguments.items() if value is not None}
    return write_call(function["name"], given)
