"""An episode with tools as chat messages in OpenAI's form, for a reward function to read."""

from typing import Any

from ragenv.chat.message import Call, Message
from ragenv.chat.openai import as_openai
from ragenv.tasks.problems import Problem


class Transcript:
    def __init__(self, task: Problem) -> None:
        opening = task.messages or [{"role": "user", "content": task.question}]
        self._messages = [Message.of(message["role"], message["content"]) for message in opening]
        self._reply: int | None = None
        """The index of the reply that is being played. A direct caller of `step` gives no replies."""

    def add_reply(self, text: str) -> None:
        self._reply = len(self._messages)
        self._messages.append(Message.of("assistant", text))

    def add_call(self, action: str, result: str) -> None:
        if self._reply is None:
            self._messages.append(Message.of("assistant", action, [action]))
        else:
            reply = self._messages[self._reply]
            self._messages[self._reply] = reply._replace(parts=(*reply.parts, Call(action)))
        self._messages.append(Message.of("tool", result))

    def ending_in(self, answer: str) -> list[dict[str, Any]]:
        if self._reply == len(self._messages) - 1:
            return as_openai(self._messages)
        return as_openai([*self._messages, Message.of("assistant", answer)])
