"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, PositiveInt, model_validator

from ragenv.chat.calls import read_call
from ragenv.chat.message import Chat
from ragenv.endpoint.apis import (
    ApiRequest,
    ChatBuilder,
    Fields,
    Json,
    PlainFormat,
    StopStrings,
    ToolSchema,
    event,
    new_id,
)
from ragenv.endpoint.apis.content import MessageContent
from ragenv.endpoint.replies import ChatReply, Refusal

_STOP_REASONS = {
    "end": "end_turn",
    "calls": "tool_use",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class _Call(Fields):
    id: str
    name: str
    input: Json


class _Result(Fields):
    tool_use_id: str
    content: MessageContent = ("",)
    is_error: bool | None = None


class _Message(Fields):
    """Its blocks are sorted by kind: tools' results, then text and images, and then calls."""

    role: Literal["system", "user", "assistant"]
    results: list[_Result] = Field(default=[], alias="tool_result")
    content: MessageContent
    calls: list[_Call] = Field(default=[], alias="tool_use")

    @model_validator(mode="before")
    @classmethod
    def _sort_blocks(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("content"), list):
            return given
        blocks: dict[str, list[Any]] = {"tool_result": [], "content": [], "tool_use": []}
        for block in given["content"]:
            kind = str(block.get("type")) if isinstance(block, dict) else ""
            blocks[kind if kind in blocks else "content"].append(block)
        return given | blocks


class _Tool(ToolSchema):
    type: Literal["custom"] | None = None
    parameters: Json = Field(validation_alias="input_schema")


class _ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _OutputOptions(Fields):
    format: PlainFormat | None = None


class MessagesRequest(ApiRequest):
    messages: list[_Message] = Field(min_length=1)
    system: MessageContent = ("",)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings = Field(default_factory=list)
    output_config: _OutputOptions = _OutputOptions()

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}

    def chat(self, stored: dict[str, ChatBuilder]) -> Chat:
        builder = ChatBuilder()
        if any(self.system):
            builder.add("system", self.system)
        for message in self.messages:
            _add(builder, message)
        messages, prefill = builder.messages(), ""
        if len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].calls:
            messages, prefill = messages[:-1], messages[-1].text
        choice = self.tool_choice
        return Chat(
            messages,
            tools=tuple(tool.as_schema() for tool in self.tools),
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            required_tool=choice.name,
            one_call=choice.disable_parallel_tool_use,
            max_tokens=self.max_tokens,
            stop_strings=tuple(self.stop_sequences),
            prefill=prefill,
        )

    def answer(self, replies: Sequence[ChatReply], stored: dict[str, ChatBuilder]) -> Json:
        [reply] = replies
        content: list[Json] = []
        if reply.text or not reply.calls:
            content.append({"type": "text", "text": reply.text})
        for name, arguments in map(read_call, reply.calls):
            call = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}
            content.append(call)
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": _STOP_REASONS[reply.finish],
            "stop_sequence": reply.stop_string,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.reply_tokens},
        }

    def events(self, answer: Json) -> Iterator[str]:
        ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
        usage = answer["usage"]
        begun: Json = (
            answer | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
        )
        yield event({"type": "message_start", "message": begun})
        for index, block in enumerate(answer["content"]):
            if block["type"] == "text":
                empty = block | {"text": ""}
                delta = {"type": "text_delta", "text": block["text"]}
            else:
                empty = block | {"input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield event({"type": "content_block_start", "index": index, "content_block": empty})
            yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": usage})
        yield event({"type": "message_stop"})


def _add(builder: ChatBuilder, message: _Message) -> None:
    for result in message.results:
        text, *rest = result.content
        content = (f"error: {text}", *rest) if result.is_error else result.content
        builder.add_result(result.tool_use_id, content)
    if any(message.content) or not message.results:
        builder.add(message.role, message.content)
    for call in message.calls:
        builder.add_call(call.id, call.name, call.input)
