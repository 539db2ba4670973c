"""How actions are written in a reply."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from ragenv.tools import calls, fences
from ragenv.tools.protocol import CallError

THINK, END_THINK = "<think>", "</think>"

_TAG = re.compile(r"</?(?:think|answer)>")
_ANSWER = re.compile(r"\s*<answer>(.*?)</answer>", re.DOTALL)
_NO_CALL = calls.OPEN + calls.CLOSE


class Demand(Enum):
    """What a reply is taken for in an environment with tools."""

    EITHER = auto()
    CALL = auto()
    ANSWER = auto()


class Reading(NamedTuple):
    actions: tuple[str, ...]
    call_starts: tuple[int, ...] = ()
    """The offset in the reply at which each tool call starts."""


class Dialect(Protocol):
    opening: str
    """Text that the prompt supplies as the start of every reply."""
    stop_strings: tuple[str, ...]

    def write(self, actions: Sequence[str], reasoning: str = "") -> str:
        """A well-formed reply."""
        ...

    def read(self, reply: str, demand: Demand, cut_off: bool) -> Reading:
        """`reply` starts with `opening`."""
        ...


class _Game:
    """Reasoning, if it is on, must be closed before the actions, with only whitespace between."""

    _own_opening = ""
    stop_strings: tuple[str, ...] = ()

    def __init__(self, think: bool, separator: str, stop_strings: tuple[str, ...]) -> None:
        self._think, self._separator = think, separator
        self.opening = THINK if think else self._own_opening
        self.stop_strings += stop_strings

    def write(self, actions: Sequence[str], reasoning: str = "") -> str:
        thought = f"{THINK}{reasoning}{END_THINK}" * self._think
        return thought + self._wrap(f" {self._separator} ".join(actions))

    def read(self, reply: str, demand: Demand, cut_off: bool) -> Reading:
        listed = self._unwrap(reply.partition(END_THINK)[2] if self._think else reply, cut_off)
        return Reading(tuple(filter(None, map(str.strip, listed.split(self._separator)))))

    def _wrap(self, actions: str) -> str:
        raise NotImplementedError

    def _unwrap(self, text: str, cut_off: bool) -> str:
        raise NotImplementedError


class AnswerTags(_Game):
    """`<answer>Up || Left</answer>`"""

    _own_opening = "<answer>"
    stop_strings: tuple[str, ...] = ("</answer>",)

    def _wrap(self, actions: str) -> str:
        return f"<answer>{actions}</answer>"

    def _unwrap(self, text: str, cut_off: bool) -> str:
        answer = _ANSWER.match(text)
        return _TAG.sub("", answer[1]) if answer else ""


class BareLine(_Game):
    """`Up || Left`"""

    def _wrap(self, actions: str) -> str:
        return actions

    def _unwrap(self, text: str, cut_off: bool) -> str:
        line, whole, _ = text.lstrip().partition("\n")
        return line if whole or not cut_off else ""


class FunctionCalls:
    """JSON objects, in Hermes's `<tool_call>` tags or bare as Llama writes them. Both are read."""

    def __init__(self, think: bool, stop_strings: tuple[str, ...], tagged: bool) -> None:
        self.opening, self.stop_strings, self._tagged = THINK * think, stop_strings, tagged

    def write(self, actions: Sequence[str], reasoning: str = "") -> str:
        thought = f"{THINK}{reasoning}{END_THINK}" if self.opening else ""
        return thought + "\n".join(map(self._write_one, actions))

    def read(self, reply: str, demand: Demand, cut_off: bool) -> Reading:
        if demand is Demand.ANSWER:
            return Reading((f"Answer: {reply}" if calls.is_call(reply) else reply,))
        thought, end, _ = reply.partition(END_THINK)
        skip = len(thought + end) if end else 0  # A call that is only thought about is not made.
        found = [(m.start(), m[1].strip()) for m in calls.TAGGED.finditer(reply, skip)]
        if not found and calls.is_call(reply[skip:]):
            found = [(skip + at, call) for at, call in calls.split_objects(reply[skip:])]
        if not found:
            return Reading((_NO_CALL if demand is Demand.CALL else reply,))
        actions = (call if calls.is_call(call) else calls.OPEN + call for _, call in found)
        return Reading(tuple(actions), tuple(at for at, _ in found))

    def _write_one(self, action: str) -> str:
        if not calls.is_call(action):
            return action
        if self._tagged:
            return f"{calls.OPEN}\n{action}\n{calls.CLOSE}"
        return calls.write_call(*calls.read_call(action), key="parameters")


class CodeFences:
    """Python blocks, which are run if the reply stops on a stop string."""

    def __init__(self, think: bool, stop_strings: tuple[str, ...]) -> None:
        self.opening = THINK * think
        self.stop_strings: tuple[str, ...] = (fences.OUTPUT_FENCE, *stop_strings)

    def write(self, actions: Sequence[str], reasoning: str = "") -> str:
        thought = f"{THINK}{reasoning}{END_THINK}" if self.opening else ""
        try:
            code = [calls.read_call(action)[1]["code"] for action in actions]
        except (CallError, KeyError):
            return thought + "\n".join(actions)
        return thought + "\n".join([*map(fences.fenced, code), fences.OUTPUT_FENCE] * bool(code))

    def read(self, reply: str, demand: Demand, cut_off: bool) -> Reading:
        if demand is Demand.ANSWER or not (demand is Demand.CALL or self._stopped(reply)):
            return Reading((reply,))
        if (code := fences.find_code(reply)) is None:
            return Reading((_NO_CALL,))
        return Reading((calls.write_call("python", code.arguments),), (code.start,))

    def splice(self, reply: str, output: str) -> str:
        """What follows `reply` in its own message."""
        forced = "" if self._stopped(reply) else f"\n{fences.OUTPUT_FENCE}"
        return forced + fences.wrap_output(reply + forced, output)

    def _stopped(self, reply: str) -> bool:
        return any(string in reply for string in self.stop_strings)
