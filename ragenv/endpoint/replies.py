"""What the user's own agent gets for a call, in no particular API's form: a reply or a refusal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ragenv.chat import calls
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.format import ChatFormat
from ragenv.chat.message import Chat
from ragenv.chat.reasoning import END_THINK, THINK, after_reasoning
from ragenv.rollout.episode import Ending, Stop
from ragenv.rollout.model import Completion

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
class ChatReply:
    text: str
    calls: tuple[str, ...]
    """Its tool calls, as JSON actions."""
    finish: Finish
    stop_string: str | None
    reasoning: str
    has_bad_call: bool
    """Whether it tried a call that is malformed or is for no listed tool. `text` then holds that."""
    prompt_tokens: int
    reply_tokens: int


def read_reply(completion: Completion, chat: Chat, chat_format: ChatFormat) -> ChatReply:
    """Split what the model wrote into reasoning, text and tool calls.

    A reply that was cut off loses its unfinished call. Any other reply with a bad call stays text.
    """
    text, call_format = completion.plain_text, chat_format.call_format or CallFormat()
    if stop_string := _first_of(chat.stop_strings, text):
        text = text[: text.index(stop_string)]
    cut_off = completion.reply.stop is Stop.LENGTH and not stop_string
    tools = () if chat.tool_choice == "none" else chat.tools or ()
    tried = call_format.read(text, tools, cut_off) if tools else {}
    good = [call for call in tried.values() if calls.called_tool(call) in calls.tool_names(tools)]
    has_bad_call = len(good) < len(tried)
    if has_bad_call and not cut_off:
        good = []
    elif tried:
        text = call_format.answer(text[: min(tried)]).strip()
    elif cut_off and tools:
        text = _without_start_of(call_format.opening(), text)

    reasoning = ""
    is_forced = chat.prefill or chat.tool_choice == "required"
    if chat_format.settings.think and (text.startswith(THINK) or not is_forced):
        text = call_format.answer(text)
        reasoning = text.partition(END_THINK)[0].removeprefix(THINK).strip()
        text = after_reasoning(text).strip()
    made = tuple(calls.write_call(*calls.read_call(call)) for call in good)
    finish: Finish = "end"
    if cut_off:
        finish = "length"
    elif made:
        finish = "calls"
    elif stop_string:
        finish = "stop_string"
    usage = completion.usage or (len(completion.prompt.ids), len(completion.reply.ids))
    made = made[:1] if chat.one_call else made
    return ChatReply(text, made, finish, stop_string, reasoning, has_bad_call, *usage)


def _first_of(strings: Sequence[str], text: str) -> str | None:
    return min((string for string in strings if string in text), key=text.index, default=None)


def _without_start_of(mark: str, text: str) -> str:
    """With the mark `<tool_call>`, the text `So <tool_c` becomes `So `."""
    for length in range(len(mark), 0, -1):
        if text.endswith(mark[:length]):
            return text[:-length]
    return text
