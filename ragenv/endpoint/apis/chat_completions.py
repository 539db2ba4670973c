"""OpenAI's Chat Completions."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field, PositiveInt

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
from ragenv.endpoint.replies import ChatReply

_FINISH_REASONS = {"end": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}


class _Called(Fields):
    name: str
    arguments: str | Json = ""


class _ToolCall(Fields):
    id: str
    function: _Called


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MessageContent | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class _Tool(Fields):
    type: Literal["function"]
    function: ToolSchema


class _StreamOptions(Fields):
    include_usage: bool | None = None


class ChatCompletionsRequest(ApiRequest):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _Tool | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    n: int = Field(default=1, ge=1, le=128)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: StopStrings = Field(default_factory=list)
    stream_options: _StreamOptions = _StreamOptions()

    # These are accepted only with the values that ask for nothing.
    response_format: PlainFormat = None
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)
    logit_bias: Json = Field(default_factory=dict, max_length=0)
    modalities: tuple[Literal["text"]] = ("text",)

    @property
    def reply_count(self) -> int:
        return self.n

    def chat(self, stored: dict[str, ChatBuilder]) -> Chat:
        builder = ChatBuilder()
        for message in self.messages:
            if message.role == "tool":
                builder.add_result(message.tool_call_id, message.content or ("",))
                continue
            builder.add(message.role, message.content or ("",))
            for call in message.tool_calls or ():
                builder.add_call(call.id, call.function.name, call.function.arguments)
        choice = self.tool_choice
        return Chat(
            builder.messages(),
            tools=tuple(tool.function.as_schema() for tool in self.tools),
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool=None if isinstance(choice, str) else choice.function.name,
            one_call=not self.parallel_tool_calls,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop_strings=tuple(self.stop),
        )

    def answer(self, replies: Sequence[ChatReply], stored: dict[str, ChatBuilder]) -> Json:
        prompt_tokens = replies[0].prompt_tokens
        reply_tokens = sum(reply.reply_tokens for reply in replies)
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [
                {
                    "index": index,
                    "message": _message(reply),
                    "finish_reason": _FINISH_REASONS[reply.finish],
                    "logprobs": None,
                }
                for index, reply in enumerate(replies)
            ],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": reply_tokens,
                "total_tokens": prompt_tokens + reply_tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[str]:
        chunk = {key: answer[key] for key in ("id", "created", "model")}
        chunk["object"] = "chat.completion.chunk"
        for choice in answer["choices"]:
            delta = dict(choice["message"])
            if "tool_calls" in delta:
                delta["tool_calls"] = [{"index": n, **c} for n, c in enumerate(delta["tool_calls"])]
            for part, reason in ((delta, None), ({}, choice["finish_reason"])):
                choices = [{"index": choice["index"], "delta": part, "finish_reason": reason}]
                yield event(chunk | {"choices": choices}, named=False)
        if self.stream_options.include_usage:
            yield event(chunk | {"choices": [], "usage": answer["usage"]}, named=False)
        yield "data: [DONE]\n\n"


def _message(reply: ChatReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [
            {
                "id": new_id("call_"),
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for name, arguments in map(read_call, reply.calls)
        ]
    return message
