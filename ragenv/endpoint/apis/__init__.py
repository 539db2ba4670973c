"""What the three APIs share. Each turns its request into a `Chat`, and the reply back.

A field that a request's class does not list is refused, so none can be ignored by mistake.
"""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ragenv.chat.calls import write_call
from ragenv.chat.message import Call, Chat, Content, Message
from ragenv.endpoint.replies import ChatReply, Refusal
from ragenv.user.code import warn_once

Json = dict[str, Any]

_RUNS_CHOICE = (
    "temperature", "top_p", "top_k", "seed", "reasoning_effort", "reasoning", "thinking", "verbosity",
    "context_management",
)  # fmt: skip


def _plain_format(given: Any) -> Any:
    if given != {"type": "text"}:
        raise ValueError(
            "the model's text cannot be held to a format. Ask for the format in the prompt, or "
            "require a call of a tool that has the schema"
        )
    return given


PlainFormat = Annotated[Any, BeforeValidator(_plain_format)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(max_length=16),
]


class Fields(BaseModel):
    """Some fields of a request. Clients add ids, cache marks and the like, which mean nothing here."""

    model_config = ConfigDict(extra="ignore")


class ToolSchema(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None

    def as_schema(self) -> str:
        function = self.model_dump(include=set(ToolSchema.model_fields), exclude_none=True)
        return json.dumps({"type": "function", "function": function}, ensure_ascii=False)


class ChatBuilder:
    """Builds the messages of a chat from any API's items."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._call_ids: list[str] = []
        self._results: list[tuple[int, Content]] = []

    def copy(self) -> "ChatBuilder":
        other = ChatBuilder()
        other._messages, other._call_ids = list(self._messages), list(self._call_ids)
        other._results = list(self._results)
        return other

    def add(self, role: str, content: Content) -> None:
        message = Message(role.replace("developer", "system"), content)
        if message.images and role != "user":
            raise Refusal(
                f"An image must be in a user's message or a tool's result, not in the role {role}."
            )
        self._messages = [*self.messages(), message]
        self._call_ids, self._results = [], []

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        try:
            given = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise Refusal(f"The arguments of the tool call {call_id} are not a JSON object.")
        if self._results or not self._messages or self._messages[-1].role != "assistant":
            self.add("assistant", ("",))
        reply = self._messages[-1]
        self._messages[-1] = reply._replace(parts=(*reply.parts, Call(write_call(name, given))))
        self._call_ids.append(call_id)

    def add_result(self, call_id: str | None, content: Content) -> None:
        if call_id not in self._call_ids:
            raise Refusal(f"The result for {call_id} does not follow a tool call with that id.")
        self._results.append((self._call_ids.index(call_id), content))

    def messages(self) -> tuple[Message, ...]:
        """A prompt has no ids, so results stand in the order of their calls."""
        ordered = sorted(self._results, key=lambda result: result[0])
        return (*self._messages, *(Message("tool", content) for _, content in ordered))


class ApiRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    bookkeeping: ClassVar[tuple[str, ...]] = (
        "metadata", "user", "store", "service_tier", "safety_identifier", "prompt_cache_key",
        "prompt_cache_retention", "prompt_cache_options", "cache_control",
    )  # fmt: skip
    """Fields that ask nothing of the reply."""

    model: str = "policy"
    stream: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = dict(json.loads(body).items())
        except (ValueError, AttributeError, RecursionError):
            raise Refusal("The request is not a JSON object.") from None
        given = {key: value for key, value in fields.items() if value is not None}
        for key in _RUNS_CHOICE:
            if given.pop(key, None) is not None:
                warn_once(f"The agent sets {key}. The run's own settings apply instead.")
        try:
            return cls.model_validate({k: v for k, v in given.items() if k not in cls.bookkeeping})
        except ValidationError as error:
            mistake = error.errors()[-1]
            where = ".".join(map(str, mistake["loc"]))
            cause = mistake["msg"].removeprefix("Value error, ").removesuffix(".")
            if mistake["type"] == "extra_forbidden":
                cause = "this endpoint does not support it"
            raise Refusal(f"{where}: {cause}.", param=str(mistake["loc"][0])) from None

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        """The body of an error, in OpenAI's form."""
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        details = {"type": kind, "param": refusal.param, "code": refusal.code}
        return {"error": {"message": str(refusal), **details}}

    @property
    def reply_count(self) -> int:
        return 1

    def chat(self, stored: dict[str, ChatBuilder]) -> Chat:
        """`stored` holds the episode's earlier conversations, for an API that can refer to them."""
        raise NotImplementedError

    def answer(self, replies: Sequence[ChatReply], stored: dict[str, ChatBuilder]) -> Json:
        raise NotImplementedError

    @classmethod
    def token_count(cls, count: int) -> Json:
        """The answer to a request that asks only for the length of its prompt."""
        return {"input_tokens": count}

    def events(self, answer: Json) -> Iterator[str]:
        """`answer` as a stream of server-sent events."""
        raise NotImplementedError


def event(data: Json, named: bool = True) -> str:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
