"""How tool calls are written in a reply: as JSON in tags, or as a model's own template writes them.

Whatever the format, the environment gets each call as the same JSON action.
"""

from collections.abc import Mapping, Sequence

from ragenv.chat import calls
from ragenv.chat.call_formats.pieces import common_start, pieces
from ragenv.chat.reasoning import END_THINK, THINK, in_reasoning


class CallFormat:
    """JSON in `<tool_call>` tags, which serves a model that has no format of its own."""

    markers: frozenset[str] = frozenset()
    """The tokenizer's added tokens that this format writes inside a reply."""

    def __init__(self, *, shows_tools: bool = False, shows_results: bool = False) -> None:
        self.shows_tools = shows_tools
        """Whether the chat template, or the server, puts the tools' schemas in the prompt."""
        self.shows_results = shows_results
        """Whether it takes a tool's result as a message of the role `tool`."""

    def takes_as_data(self, actions: Sequence[str]) -> bool:
        """Whether the template, or the server, can be given these calls apart from a reply's text."""
        return self.shows_results and all(map(calls.is_well_formed, actions))

    def example(self) -> str:
        """A call with placeholders, for the prompt."""
        return calls.in_tags(calls.FORM)

    def write(self, actions: Sequence[str], text: str = "") -> str:
        """The reply that says `text` and makes these calls."""
        return "\n".join(filter(None, [text, *map(calls.in_tags, actions)]))

    def opening(self, tool: str | None = None) -> str:
        """The text that every call starts with, or every call of `tool`."""
        one = self.write([calls.write_call(tool or "a", {})])
        other = self.write([calls.write_call(tool or "b", {"key": "value"})])
        # A quote or a brace is usually one token with what follows it, so the model writes it.
        return common_start(one, other).rstrip(' "{')

    def stop_strings(self) -> tuple[str, ...]:
        """What ends a reply after its first call, if the format closes a call with `</tool_call>`.

        The tag alone may be part of an argument, so the string starts with what precedes it.
        """
        sample = self.write([calls.write_call("a", {"key": "value"})])
        before, tag, _ = sample.rpartition(calls.CLOSE)
        if not tag:
            return ()
        last_piece = pieces(before.rstrip())[-1]
        return (before[before.rindex(last_piece) :] + tag,)

    def read(self, reply: str, tools: Sequence[str], cut_off: bool) -> dict[int, str]:
        """The calls outside the reasoning, by their offsets. `tools` holds each schema as JSON."""
        found = self._find(reply, 0, tools, cut_off)
        if END_THINK in reply and not self._is_in_argument(reply, reply.index(END_THINK), found):
            found = self._find(reply, reply.index(END_THINK) + len(END_THINK), tools, cut_off)
        made = {}
        for offset, call in found.items():
            if not self._in_reasoning(reply, offset):
                made[offset] = call
                reply = _without_reasoning_tags_of(call, reply, offset)
        return made

    def answer(self, reply: str) -> str:
        """A reply that holds no call, as the environment is to see it."""
        return reply

    def _find(self, reply: str, start: int, tools: Sequence[str], cut_off: bool) -> dict[int, str]:
        return calls.find_calls(reply, start)

    def _is_in_argument(self, reply: str, offset: int, found: Mapping[int, str]) -> bool:
        """Whether the `</think>` at `offset` is part of one of the calls that were `found`."""
        start = max((start for start in found if start < offset), default=None)
        if start is None or self._in_reasoning(reply, min(found)):
            return False
        return END_THINK in found[start] and calls.is_well_formed(found[start])

    def _in_reasoning(self, reply: str, offset: int) -> bool:
        return in_reasoning(reply, offset)


def _without_reasoning_tags_of(call: str, reply: str, offset: int) -> str:
    """`reply` with blanks for each `<think>` in this call's arguments, where it opens no reasoning."""
    return reply[:offset] + reply[offset:].replace(THINK, " " * len(THINK), call.count(THINK))
