"""A model's own format of tool calls, learnt from its chat template and checked by a round trip."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from ragenv.chat import calls
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.call_formats.rendering import CallRenderer
from ragenv.chat.call_formats.syntax import CallSyntax
from ragenv.chat.calls import CallError
from ragenv.chat.reasoning import END_THINK, THINK, in_reasoning

ONE_CALL = "one call"

_PROGRAM = "  if a < b:\n    print(\"%d\\n\" % a, end='')\n"
_CHECKS: dict[str, list[dict[str, Any]]] = {
    ONE_CALL: [{"text": "6*7"}],
    "two calls": [{"text": "a"}, {"text": "b"}],
    "no arguments": [{}],
    "numbers": [{"text": "7", "count": 7}],
    "objects": [{"options": {"sizes": [1, 2.5], "strict": True, "name": "a, b"}, "text": "a"}],
    "code": [{"text": _PROGRAM, "count": 1}],
}
_TYPES = {"text": {"type": "string"}, "count": {"type": "integer"}, "options": {"type": "object"}}
_FUNCTION = {"name": "check", "parameters": {"type": "object", "properties": _TYPES}}
_TOOLS = (json.dumps({"type": "function", "function": _FUNCTION}),)


class NativeCallFormat(CallFormat):
    """Writes calls through the template. JSON in tags is read too, whatever the model's format.

    Of the ways to read calls, it takes the first that gets the most of a few known ones right: plain
    JSON, a parser that is derived from the template, and the tokenizer's own parser. The last also
    gets a try at any reply in which the others find no well-formed call.
    """

    def __init__(self, renderer: CallRenderer, tokenizer: Any, added: Collection[str]) -> None:
        super().__init__(shows_tools=renderer.shows_tools, shows_results=renderer.shows_results)
        self.renderer = renderer
        sample = renderer.sample()
        self.markers = frozenset(token for token in added if token.strip() and token in sample)
        self._reasoning_marks = renderer.reasoning_marks() or _declared_reasoning_marks(tokenizer)
        self._syntax: CallSyntax | None = None
        self._parser: Any = None
        self._prefers_parser = False
        self.misread = self._check()
        """The kinds of call that do not come back as the template wrote them."""
        if self.misread:
            self._derive_syntax()
        if getattr(tokenizer, "response_template", None):
            self._try_parser(tokenizer)

    @property
    def is_plain_json(self) -> bool:
        usual_tags = {calls.OPEN, calls.CLOSE, THINK, END_THINK}
        return self._syntax is None and self.markers <= usual_tags

    def takes_as_data(self, actions: Sequence[str]) -> bool:
        fits = len(actions) == 1 or self.renderer.writes_several
        return fits and super().takes_as_data(actions)

    def example(self) -> str:
        return self.write([calls.write_call("NAME", {"ARGUMENT": "VALUE"})])

    def write(self, actions: Sequence[str], text: str = "") -> str:
        return self.renderer.write(actions, text)

    def answer(self, reply: str) -> str:
        """The model's own marks of reasoning become `<think>` tags, and other markers are dropped."""
        if self._reasoning_marks:
            opening, closing = map(re.escape, self._reasoning_marks)
            reply = re.sub(
                rf"(?s){opening}(.*?)({closing}|\Z)",
                lambda block: THINK + block[1] + (END_THINK if block[2] else ""),
                reply,
            )
        for marker in self.markers - {THINK, END_THINK}:
            reply = reply.replace(marker, "")
        return reply

    def _find(self, reply: str, start: int, tools: Sequence[str], cut_off: bool) -> dict[int, str]:
        found = self._syntax.find(reply, start, tools) if self._syntax else {}
        found = found or calls.find_calls(reply, start)
        if found and not self._prefers_parser and all(map(calls.is_well_formed, found.values())):
            return found
        # The tokenizer's parser would make a whole call of one that was cut off.
        parsed = self._parse(reply[start:], tools) if self._parser and not cut_off else []
        if len(parsed) == len(found):
            return dict(zip(found, parsed, strict=True))
        if len(parsed) < len(found):  # It passed over a malformed call, of which the model is told.
            return found
        return _placed_by_name(parsed, reply, start)

    def _in_reasoning(self, reply: str, offset: int) -> bool:
        if self._reasoning_marks and in_reasoning(reply, offset, *self._reasoning_marks):
            return True
        return in_reasoning(reply, offset)

    def _parse(self, text: str, tools: Sequence[str]) -> list[str]:
        try:
            message = self._parser.parse_response(
                text, prefix="", tools=list(map(json.loads, tools))
            )
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            return [calls.write_call(each["name"], each.get("arguments")) for each in functions]
        except Exception:  # Its errors on a malformed call are of many types.
            return []

    def _derive_syntax(self) -> None:
        try:
            self._syntax = CallSyntax(self.write)
        except ValueError:
            return
        if len(misread := self._check()) < len(self.misread):
            self.misread = misread
        else:
            self._syntax = None

    def _try_parser(self, tokenizer: Any) -> None:
        self._parser, self._prefers_parser = tokenizer, True
        misread = self._check()
        self._prefers_parser = len(misread) < len(self.misread)
        if self._prefers_parser:
            self.misread = misread
        elif len(misread) > len(self.misread):
            self._parser = None

    def _check(self) -> list[str]:
        return [kind for kind, arguments in _CHECKS.items() if not self._comes_back(arguments)]

    def _comes_back(self, arguments: Sequence[dict[str, Any]]) -> bool:
        made = [("check", each) for each in arguments]
        try:
            reply = self.write([calls.write_call(*call) for call in made])
            found = self.read(reply, _TOOLS, cut_off=False)
            return list(map(calls.read_call, found.values())) == made
        except (CallError, ValueError):
            return False


def _declared_reasoning_marks(tokenizer: Any) -> tuple[str, str] | None:
    """Those in the tokenizer's own description of its replies, if it gives them as plain text."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields") or {}
    for name in ("thinking", "reasoning", "reasoning_content"):
        opening, closing = (fields.get(name, {}).get(key) for key in ("open", "close"))
        if isinstance(opening, str) and isinstance(closing, str):
            return opening.strip(), closing.strip()
    return None


def _placed_by_name(actions: Sequence[str], reply: str, start: int) -> dict[int, str]:
    """The tokenizer's parser gives no offsets, so each call is taken to start at its tool's name."""
    placed = {}
    for action in actions:
        start = max(reply.find(str(json.loads(action)["name"]), start), start)
        placed[start] = action
        start += 1
    return placed
