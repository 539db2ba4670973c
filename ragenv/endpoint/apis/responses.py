"""OpenAI's Responses."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter

from ragenv.chat.calls import read_call
from ragenv.chat.message import Chat, Message
from ragenv.endpoint.apis import (
    ApiRequest,
    ChatBuilder,
    Fields,
    Json,
    PlainFormat,
    ToolSchema,
    event,
    new_id,
)
from ragenv.endpoint.apis.content import MessageContent
from ragenv.endpoint.replies import ChatReply, Refusal


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: MessageContent


class _Call(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: MessageContent


def _typed_items(given: Any) -> Any:
    """The input may be plain text, and a message may leave out its type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


_Items = Annotated[
    list[Annotated[_Message | _Call | _Result, Field(discriminator="type")]],
    BeforeValidator(_typed_items),
]
_ITEMS: TypeAdapter[_Items] = TypeAdapter(_Items)


class _Tool(ToolSchema):
    type: Literal["function"]


class _TextOptions(Fields):
    format: PlainFormat = None


class ResponsesRequest(ApiRequest):
    bookkeeping = (*ApiRequest.bookkeeping, "stream_options")

    input: _Items = Field(min_length=1)
    instructions: str = ""
    previous_response_id: str | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _Tool | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: PositiveInt | None = None

    # These are accepted only with the values that ask for nothing.
    text: _TextOptions = _TextOptions()
    include: list[Literal["reasoning.encrypted_content"]] = Field(default_factory=list)
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def chat(self, stored: dict[str, ChatBuilder]) -> Chat:
        system = (Message.of("system", self.instructions),) if self.instructions else ()
        choice = self.tool_choice
        return Chat(
            system + self._builder(stored).messages(),
            tools=tuple(tool.as_schema() for tool in self.tools),
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool=None if isinstance(choice, str) else choice.name,
            one_call=not self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
        )

    def answer(self, replies: Sequence[ChatReply], stored: dict[str, ChatBuilder]) -> Json:
        [reply] = replies
        is_cut = reply.finish == "length"
        output = list(_output(reply))
        response_id = new_id("resp_")
        stored[response_id] = _with_items(self._builder(stored), _ITEMS.validate_python(output))
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "incomplete" if is_cut else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.reply_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.reply_tokens,
            },
            **self.model_dump(include={"model", "tools", "tool_choice", "parallel_tool_calls"}),
        }

    @classmethod
    def token_count(cls, count: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count}

    def events(self, answer: Json) -> Iterator[str]:
        begun: Json = answer | {"status": "in_progress", "output": [], "usage": None}
        steps: list[tuple[str, Json]] = [
            ("created", {"response": begun}),
            ("in_progress", {"response": begun}),
        ]
        for index, item in enumerate(answer["output"]):
            steps += [(kind, fields | {"output_index": index}) for kind, fields in _steps_of(item)]
        steps.append((answer["status"], {"response": answer}))
        for number, (kind, fields) in enumerate(steps):
            yield event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _builder(self, stored: dict[str, ChatBuilder]) -> ChatBuilder:
        earlier = self.previous_response_id
        if earlier and earlier not in stored:
            message = f"This episode has no response with the id {earlier}."
            raise Refusal(message, param="previous_response_id", code="previous_response_not_found")
        return _with_items(stored[earlier].copy() if earlier else ChatBuilder(), self.input)


def _with_items(builder: ChatBuilder, items: Sequence[_Message | _Call | _Result]) -> ChatBuilder:
    for item in items:
        if isinstance(item, _Message):
            builder.add(item.role, item.content)
        elif isinstance(item, _Call):
            builder.add_call(item.call_id, item.name, item.arguments)
        else:
            builder.add_result(item.call_id, item.output)
    return builder


def _output(reply: ChatReply) -> Iterator[Json]:
    if reply.text or not reply.calls:
        yield {
            "type": "message",
            "id": new_id("msg_"),
            "role": "assistant",
            "status": "incomplete" if reply.finish == "length" else "completed",
            "content": [{"type": "output_text", "text": reply.text, "annotations": []}],
        }
    for name, arguments in map(read_call, reply.calls):
        yield {
            "type": "function_call",
            "id": new_id("fc_"),
            "call_id": new_id("call_"),
            "status": "completed",
            "name": name,
            "arguments": json.dumps(arguments, ensure_ascii=False),
        }


def _steps_of(item: Json) -> Iterator[tuple[str, Json]]:
    """The events that build one item of the output."""
    place = {"item_id": item["id"]}
    if item["type"] == "message":
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    else:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | whole
    yield "output_item.done", {"item": item}
