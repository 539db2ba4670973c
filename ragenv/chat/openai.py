"""Messages in the form of OpenAI's Chat Completions, for chat templates, APIs and reward functions."""

import json
from collections.abc import Sequence
from typing import Any

from ragenv.chat import calls
from ragenv.chat.message import Message


def as_openai(messages: Sequence[Message], arguments_as_text: bool = True) -> list[dict[str, Any]]:
    """Each result names the call that it answers. A malformed call is left out of `tool_calls`."""
    chat = []
    unanswered: list[dict[str, Any] | None] = []
    for index, message in enumerate(messages):
        entry: dict[str, Any] = {"role": message.role, "content": message.text}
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


def _tool_call(action: str, call_id: str, arguments_as_text: bool) -> dict[str, Any] | None:
    if not calls.is_well_formed(action):
        return None
    name, arguments = calls.read_call(action)
    given = json.dumps(arguments, ensure_ascii=False) if arguments_as_text else arguments
    function = {"name": name, "arguments": given}
    return {"id": call_id, "type": "function", "function": function}
