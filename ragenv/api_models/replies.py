"""Reads what an endpoint answers: a chat completion, or an error."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ragenv.runtime.http import HttpError

# Some servers refuse the turn after a call unless these fields of the reply come back.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_CUT_OFF = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
# The fields of an error's body that hold its wording. Others may repeat the request.
_ERROR_FIELDS = ("error", "errors", "detail", "message", "msg", "code", "type", "metadata", "raw")

# Providers share no status or code for a prompt that is too long. But each names the prompt or the
# context, and says that it is too large.
_PROMPT = re.compile(
    r"context ?(length|window|size|limit|overflow)|\b(prompt|model len(gth)?|token limit)\b"
    r"|\binputs?\b(?! should)|messages\[\d+\]\.content"  # "Input should" is about any field.
    r"|(length of|tokens in) the messages|(request|messages?) (is |are )?too long"
)
_TOO_LARGE = re.compile(
    r"exceed|overflow|too (long|large|many tokens)|(longer|larger|greater|more) than|reduce the length"
    r"|max(imum)? (\w+ )?(length|tokens)|tokens.* must be <|less than \d+ tokens|range of input length"
)
_TOO_MANY_IMAGES = re.compile(r"too many images|at most [1-9]\d* image|max(imum)? number of images")
_OTHER_LIMIT = re.compile(r"rate ?limit|quota|per (min|hour|day)|deadline|time ?out|timed out")


class PromptTooLong(HttpError):
    """The prompt and the longest reply that was asked for do not fit in the model's context."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """As JSON, which may be malformed."""
    extra_content: Any
    """What the server wants back with this call in later requests."""


@dataclass(frozen=True)
class ApiReply:
    text: str
    """The message's text. Reasoning that the server keeps apart is not in it."""
    refusal: str
    finish_reason: str
    calls: tuple[ToolCall, ...]
    reasoning: dict[str, Any]
    """The message's fields of reasoning, under the server's own names."""
    prompt_tokens: int
    reply_tokens: int

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason in _CUT_OFF

    @property
    def is_filtered(self) -> bool:
        return self.finish_reason.startswith("content_filter")

    @property
    def defect(self) -> str | None:
        """Why this is not a whole answer, as words that can follow "its reply"."""
        if self.refusal or self.finish_reason == "refusal":
            return f"is a refusal: {(self.refusal or self.text)[:200]!r}"
        if self.is_filtered:
            return "was withheld by the server's content filter"
        if self.is_cut_off:
            return "was cut off at the length limit"
        return None


def read_reply(body: Any) -> ApiReply | None:
    """The first choice of a chat completion. None if the body is no such thing."""
    try:
        choice, usage = body["choices"][0], body.get("usage") or {}
        message = choice.get("message") or {}
        reply = ApiReply(
            text=_joined(message.get("content"), "text"),
            refusal=message.get("refusal") or _joined(message.get("content"), "refusal"),
            finish_reason=str(choice.get("finish_reason") or "").lower(),
            calls=tuple(map(_read_call, message.get("tool_calls") or ())),
            reasoning={name: message[name] for name in _REASONING_FIELDS if message.get(name)},
            prompt_tokens=int(usage.get("prompt_tokens") or 0),
            reply_tokens=int(usage.get("completion_tokens") or 0),
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return reply if message or reply.defect else None


def says_too_long(status: int, body: Any) -> bool:
    """Whether an error says that the prompt does not fit. `body` is its JSON value, or its text."""
    wording = " ".join(_wordings(body)).lower().replace("_", " ")
    if status in (401, 402, 403, 404, 429) or _OTHER_LIMIT.search(wording):
        return False
    if status == 413 or _TOO_MANY_IMAGES.search(wording):
        return True
    return bool(_PROMPT.search(wording) and _TOO_LARGE.search(wording))


def _wordings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _wordings(item)
    elif isinstance(value, dict):
        yield from _wordings([value.get(name) for name in _ERROR_FIELDS if name in value])


def _joined(content: Any, kind: str) -> str:
    """The parts of one kind. A message's content is its text, or a list of typed parts."""
    given = content if isinstance(content, list) else [content or ""]
    parts = [{"text": part} if isinstance(part, str) else part for part in given]
    return "".join(part[kind] for part in parts if part.get("type", "text") == kind)


def _read_call(call: dict[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments") or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(call["function"]["name"], text, call.get("extra_content"))
