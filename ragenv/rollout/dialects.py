"""How actions are written in a reply."""

import re
from typing import Protocol

THINK, END_THINK = "<think>", "</think>"

_TAG = re.compile(r"</?(?:think|answer)>")
_ANSWER = re.compile(r"\s*<answer>(.*?)</answer>", re.DOTALL)


class Dialect(Protocol):
    opening: str
    """Text that the prompt supplies as the start of every reply."""
    stop_strings: tuple[str, ...]

    def wrap(self, actions: str) -> str:
        """A well-formed reply around `actions`, to show in the prompt."""
        ...

    def unwrap(self, reply: str) -> str:
        """The text of the actions in a reply that starts with `opening`; empty if malformed."""
        ...


class AnswerTags:
    """`<answer>Up || Left</answer>`"""

    opening = "<answer>"
    stop_strings: tuple[str, ...] = ("</answer>",)

    def wrap(self, actions: str) -> str:
        return f"<answer>{actions}</answer>"

    def unwrap(self, reply: str) -> str:
        answer = _ANSWER.match(reply)
        return _TAG.sub("", answer[1]) if answer else ""


class BareLine:
    """`Up || Left`"""

    opening = ""
    stop_strings: tuple[str, ...] = ()

    def wrap(self, actions: str) -> str:
        return actions

    def unwrap(self, reply: str) -> str:
        return reply.strip().partition("\n")[0]


class Thinking:
    """`<think>reasoning</think>`, followed by another dialect with only whitespace between."""

    opening = THINK

    def __init__(self, inner: Dialect) -> None:
        self._inner = inner
        self.stop_strings = inner.stop_strings

    def wrap(self, actions: str) -> str:
        return f"{THINK}your reasoning{END_THINK}{self._inner.wrap(actions)}"

    def unwrap(self, reply: str) -> str:
        return self._inner.unwrap(reply.partition(END_THINK)[2])


def make_dialect(name: str, think: bool) -> Dialect:
    dialect = AnswerTags() if name == "answer" else BareLine()
    return Thinking(dialect) if think else dialect
