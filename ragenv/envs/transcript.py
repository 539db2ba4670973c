"""An episode with tools as chat messages in OpenAI's form, for a reward function to read."""

import json
from typing import Any

from ragenv.chat.calls import is_well_formed, read_call
from ragenv.tasks.problems import Problem


class Transcript:
    def __init__(self, task: Problem) -> None:
        opening = task.messages or [{"role": "user", "content": task.question}]
        self._messages: list[dict[str, Any]] = [dict(message) for message in opening]
        self._reply: dict[str, Any] | None = None
        """The reply whose actions are being played. Who calls `step` directly gives no replies."""

    def add_reply(self, text: str) -> None:
        self._reply = {"role": "assistant", "content": text}
        self._messages.append(self._reply)

    def add_call(self, action: str, result: str) -> None:
        reply = self._reply
        if reply is None:
            reply = {"role": "assistant", "content": action}
            self._messages.append(reply)
        message = {"role": "tool", "content": result}
        if is_well_formed(action):
            name, arguments = read_call(action)
            call_id = f"call_{len(self._messages)}"
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            call = {"id": call_id, "type": "function", "function": function}
            reply.setdefault("tool_calls", []).append(call)
            message |= {"tool_call_id": call_id, "name": name}
        self._messages.append(message)

    def ending_in(self, answer: str) -> list[dict[str, Any]]:
        if self._reply is self._messages[-1]:
            return self._messages
        return [*self._messages, {"role": "assistant", "content": answer}]
