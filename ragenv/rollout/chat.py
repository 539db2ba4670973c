"""A call that the user's own agent makes to the model, and its reply, in no particular API's form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ragenv.chat import calls
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.dialects import Dialect
from ragenv.chat.reasoning import END_THINK, THINK, after_reasoning
from ragenv.rollout.episode import Ending, Ids, Move, Stop
from ragenv.rollout.situation import Briefing
from ragenv.tasks.chats import ChatMessage

Finish = Literal["end", "calls", "stop_string", "length"]


class Refusal(Exception):
    """A request that gets an error for an answer. `param` names the field that is at fault."""

    def __init__(
        self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class LimitReached(Refusal):
    """The episode has no turn or no context left. That is the model's doing, and so is scored."""

    def __init__(self, ending: Ending, message: str) -> None:
        if ending is Ending.CONTEXT_LIMIT:
            super().__init__(message, code="context_length_exceeded")
        else:  # Agents try again after an unknown error of status 400, but not after 403.
            super().__init__(message, status=403, code="max_turns")
        self.ending = ending


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[ChatMessage, ...]
    tools: tuple[str, ...] = ()
    """Each function's schema, as JSON."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """The tool that a `required` call must be for."""
    one_call: bool = False
    """Whether the reply may make only one call."""
    max_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()
    prefill: str = ""
    """Text that the reply goes on from."""

    def __post_init__(self) -> None:
        names = self.tool_names
        is_offered = self.required_tool in (None, *names)
        if self.tool_choice == "required" and not (names and is_offered):
            raise Refusal("tool_choice asks for a tool that is not in tools.", param="tool_choice")
        if self.tool_choice == "required" and self.prefill:
            raise Refusal("A prefilled reply cannot be a required call.", param="tool_choice")

    @property
    def tool_names(self) -> list[str]:
        return [json.loads(tool)["function"]["name"] for tool in self.tools]

    @property
    def character_count(self) -> int:
        texts = [text for message in self.messages for text in (message.text, *message.calls)]
        return sum(map(len, [*texts, *self.tools]))

    def reply_limit(self, run_limit: int) -> int:
        return min(self.max_tokens or run_limit, run_limit)


@dataclass(frozen=True)
class ChatReply:
    text: str
    calls: tuple[str, ...]
    """Its tool calls, as JSON actions."""
    finish: Finish
    stop_string: str | None = None
    reasoning: str = ""
    has_bad_call: bool = False
    """Whether it tried a call that is malformed or is for no listed tool. `text` then holds that."""
    prompt_tokens: int = 0
    reply_tokens: int = 0


class Earlier(NamedTuple):
    """An earlier call, whose messages and reply a request starts with."""

    ids: Ids
    """Its prompt and its reply."""
    message_count: int
    """How many of the request's messages those stand for."""


@dataclass(frozen=True)
class ModelCall:
    """All that is needed to answer a request."""

    request: ChatRequest
    briefing: Briefing
    earlier: Earlier | None
    seed: int


class Answer(NamedTuple):
    move: Move
    """For the record. Its prompt holds all the ids."""
    reply: ChatReply
    """For the user's agent."""


def read_reply(
    text: str, stop: Stop, request: ChatRequest, call_format: CallFormat, think: bool
) -> ChatReply:
    """Split what the model wrote into reasoning, text and tool calls. `text` has no prefill.

    A reply that was cut off loses its unfinished call. Any other reply with a bad call stays text.
    """
    stop_string = _first_of(request.stop_strings, text)
    if stop_string:
        text = text[: text.index(stop_string)]
    cut_off = stop is Stop.LENGTH and not stop_string
    may_call = bool(request.tools) and request.tool_choice != "none"
    tried = call_format.read(text, request.tools, cut_off) if may_call else {}
    names = request.tool_names
    good = [call for call in tried.values() if calls.called_tool(call) in names]
    has_bad_call = len(good) < len(tried)
    if has_bad_call and not cut_off:
        good = []
    elif tried:
        text = call_format.answer(text[: min(tried)]).strip()
    elif cut_off and may_call:
        text = _without_start_of(call_format.opening(), text)

    reasoning = ""
    if think:
        text = call_format.answer(text)
        reasoning = text.partition(END_THINK)[0].removeprefix(THINK).strip()
        text = after_reasoning(text).strip()
    made = [calls.write_call(*calls.read_call(call)) for call in good]
    finish: Finish = "end"
    if cut_off:
        finish = "length"
    elif made:
        finish = "calls"
    elif stop_string:
        finish = "stop_string"
    made = made[:1] if request.one_call else made
    return ChatReply(text, tuple(made), finish, stop_string, reasoning, has_bad_call)


def scripted_reply(content: str | Sequence[str], request: ChatRequest, dialect: Dialect) -> str:
    """The reply's text for what a script gives, which is either that text or a list of actions.

    An action such as `{"name": "Ada"}` is written as a call only if the request has that tool.
    """
    if isinstance(content, str):
        return content
    if any(calls.called_tool(action) in request.tool_names for action in content):
        return dialect.write(content)
    return dialect.thought("") + "\n".join(content)


def _first_of(strings: Sequence[str], text: str) -> str | None:
    return min((string for string in strings if string in text), key=text.index, default=None)


def _without_start_of(mark: str, text: str) -> str:
    """With the mark `<tool_call>`, the text `So <tool_c` becomes `So `."""
    for length in range(len(mark), 0, -1):
        if text.endswith(mark[:length]):
            return text[:-length]
    return text
