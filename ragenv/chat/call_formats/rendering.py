"""Has a chat template write tool calls and their results, and cuts them out of the conversation."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from ragenv.chat import calls
from ragenv.chat.call_formats.pieces import TAG, common_start
from ragenv.chat.call_formats.syntax import KEY, NAME, TEXT
from ragenv.chat.reasoning import END_THINK, THINK
from ragenv.errors import UsageError

Render = Callable[[Sequence[dict[str, Any]], Sequence[Any], str], str]
"""(messages, tools, prompt ending) -> the conversation. It raises `UsageError` if it cannot."""

_QUESTION, _RESULT, _THOUGHT = "RagenvQuestion", "RagenvResult", "RagenvThought"
_EMPTY_REASONING = re.compile(rf"^\s*(?:{THINK})?\s*{END_THINK}")
_ASKING = {"role": "user", "content": _QUESTION}
PROBE_TOOLS = [calls.function_schema(NAME, "Probes.", **{KEY: "Any"})]
_CALL = calls.write_call(NAME, {KEY: TEXT})


class CallRenderer:
    """Raises `UsageError` if the template writes no tool calls."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.arguments_as_text = False
        if not self._writes(1):
            self.arguments_as_text = True  # As OpenAI's API has them.
            if not self._writes(1):
                raise UsageError("The chat template writes no tool calls.")
        self.writes_several = self._writes(2)
        answered = self._after_question([{"role": "assistant", "content": TEXT}])
        self._has_end_tag = bool(TAG.search(answered.partition(TEXT)[2]))
        # A prompt may end in empty reasoning that an earlier reply does not have.
        self._header = common_start(self._after_question([], "header"), answered)
        self._closing = self.write([_CALL]).rpartition(TEXT)[2]
        self.shows_tools = NAME in render([_ASKING], PROBE_TOOLS, "header")
        calling = self._calling([_CALL])
        self.shows_results = self._shows_result([calling, *_results(calling, [_RESULT])])
        self.shows_results_alone = self._shows_result(
            [{"role": "assistant", "content": TEXT}, {"role": "tool", "content": _RESULT}]
        )
        """Whether a result is shown even after a message that does not list its calls."""

    def write(self, actions: Sequence[str], text: str = "") -> str:
        """The reply that says `text` and makes these calls, without its end token."""
        if len(actions) > 1 and not self.writes_several:
            return "\n".join([self.write(actions[:1], text), self.write(actions[1:])])
        reply = self._reply(self._calling(actions) | {"content": text})
        # Some templates start each reply with empty reasoning, which is not part of the call.
        return _EMPTY_REASONING.sub("", reply).strip("\n")

    def after_calls(self, names: Sequence[str], results: Sequence[str], ending: str) -> str:
        """All that lies between a reply's last call and the next reply, from the end token on."""
        actions = [calls.write_call(name, {KEY: TEXT}) for name in names]
        calling = self._calling(actions if self.writes_several else actions[:1])
        chat = [calling, *_results(calling, results)]
        written = self._after_question(chat, ending)
        after_last_call = written.split(TEXT, len(calling["tool_calls"]))[-1]
        return after_last_call.removeprefix(self._closing)

    def sample(self) -> str:
        """A reply with reasoning, text and two calls, as far as the template allows them together."""
        return self._with(content=_RESULT) + self._with_reasoning() + self.write([_CALL, _CALL])

    def reasoning_marks(self) -> tuple[str, str] | None:
        """The text that opens the model's reasoning and the tag that closes it, if it has them."""
        opening, _, rest = self._with_reasoning().partition(_THOUGHT)
        closing = TAG.search(rest)
        return (opening.strip(), closing[0]) if closing and TAG.search(opening) else None

    def _with_reasoning(self) -> str:
        return self._with(reasoning_content=_THOUGHT, reasoning=_THOUGHT, thinking=_THOUGHT)

    def _with(self, **fields: str) -> str:
        try:
            return self._reply(self._calling([_CALL]) | fields)
        except UsageError:
            return ""

    def _reply(self, message: dict[str, Any]) -> str:
        """What the model would write to give this message, less its end token."""
        written = self._after_question([message])
        reply = written.removeprefix(common_start(self._header, written))
        tags = list(TAG.finditer(reply))
        return reply[: tags[-1].start()] if tags and self._has_end_tag else reply

    def _calling(self, actions: Sequence[str]) -> dict[str, Any]:
        tool_calls = []
        for number, (name, arguments) in enumerate(map(calls.read_call, actions)):
            given = (
                json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
            )
            call_id = f"call{number:05d}"  # Some templates insist on nine letters or digits.
            function = {"name": name, "arguments": given}
            tool_calls.append({"id": call_id, "type": "function", "function": function})
        return {"role": "assistant", "content": "", "tool_calls": tool_calls}

    def _writes(self, count: int) -> bool:
        try:
            return self._after_question([self._calling([_CALL] * count)]).count(TEXT) == count
        except UsageError:
            return False

    def _shows_result(self, messages: Sequence[dict[str, Any]]) -> bool:
        try:
            return _RESULT in self._after_question(messages, "header")
        except UsageError:
            return False

    def _after_question(self, messages: Sequence[dict[str, Any]], ending: str = "closed") -> str:
        return self._render([_ASKING, *messages], PROBE_TOOLS, ending).partition(_QUESTION)[2]


def _results(calling: dict[str, Any], results: Sequence[str]) -> list[dict[str, Any]]:
    """A message for each result. Those beyond the calls are put down to the last call."""
    messages = []
    for number, result in enumerate(results):
        call = calling["tool_calls"][min(number, len(calling["tool_calls"]) - 1)]
        name = call["function"]["name"]
        messages.append(
            {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
        )
    return messages
