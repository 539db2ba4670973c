"""Derives a parser of tool calls from the way that a chat template writes a few known ones.

Whatever stands around the known name, keys and values is the format's fixed text. For example:

    <call><function=NAME><parameter=KEY>TEXT</parameter></function></call>
    |-- first call-|    |first key|   | |   |-closing--||-- end --|
                                    opening

The arguments are either one JSON object, or a series of fields as they are here.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ragenv.chat import calls
from ragenv.chat.call_formats.pieces import TAG, common_end, common_start, loosely, pieces
from ragenv.chat.call_formats.schemas import Parameters
from ragenv.chat.call_formats.values import literal, with_json_quotes

NAME, KEY, TEXT = "ragenv_tool", "ragenv_first", "RagenvText"
_SECOND_KEY, _NUMBER = "ragenv_second", 73737
_TO_ESCAPE = "a\\b\nc"
_WORD = r"[\w.-]+"
_BEFORE_OBJECT = re.compile(r"[^{]{0,100}(?=\{)")
_DECODER = json.JSONDecoder(strict=False)

Write = Callable[[Sequence[str]], str]
"""JSON actions -> the reply that makes those calls."""


class CallSyntax:
    """Raises `ValueError` if the known calls show no format that it can follow."""

    def __init__(self, write: Write) -> None:
        call = calls.write_call(NAME, {KEY: TEXT})
        one, two = write([call]), write([call, call])
        self._first_call = _before_name(one.partition(KEY)[0])
        between_calls = _before_name(two.partition(TEXT)[2].partition(KEY)[0])
        if not self._first_call.strip():
            raise ValueError("nothing marks the start of a call")
        self._later_call = common_end(self._first_call, between_calls).strip()
        as_object = re.search(rf'\{{\s*"{KEY}"\s*:\s*"{TEXT}"\s*\}}', one)
        self._fields = None if as_object else _Fields(write, between_calls)

    def find(self, reply: str, start: int, tools: Sequence[str]) -> dict[int, str]:
        """The calls from `start` on, as JSON actions by their offsets."""
        functions = [json.loads(tool)["function"] for tool in tools]
        schemas = {function["name"]: function.get("parameters") for function in functions}
        # A mark as short as "[" also occurs in prose, so there only a known name makes a call.
        name = _WORD if len(self._first_call.strip()) > 3 else _one_of(list(schemas))
        named = rf"\s*(?P<name>{name})"
        any_call = (
            f"(?:{loosely(self._first_call)}|{loosely(self._later_call or self._first_call)})"
        )
        found: dict[int, str] = {}
        head = re.compile(loosely(self._first_call) + named).search(reply, start)
        while head:
            try:
                arguments, end = self._arguments(reply, head.end(), schemas.get(head["name"]))
                found[head.start()] = calls.write_call(head["name"], arguments)
            except (ValueError, RecursionError):
                end = head.end()
                found[head.start()] = calls.OPEN + reply[head.start("name") :]
            adjoining = self._fields and self._fields.next_call(named, reply, end)
            head = adjoining or re.compile(any_call + named).search(reply, end)
        return found

    def _arguments(self, reply: str, start: int, schema: Any) -> tuple[Any, int]:
        """The arguments that follow a name, and where they end."""
        if self._fields:
            return self._fields.read(reply, start, Parameters(schema))
        if (before := _BEFORE_OBJECT.match(reply, start)) is None:
            raise ValueError("the call has no arguments")
        return _DECODER.raw_decode(reply, before.end())


class _Marks(NamedTuple):
    """The fixed text on either side of a value."""

    opening: str
    closing: str


class _Fields:
    """Arguments that are written one by one. Text may have other marks than other values have."""

    def __init__(self, write: Write, between_calls: str) -> None:
        def written(arguments: dict[str, Any]) -> str:
            return write([calls.write_call(NAME, arguments)])

        texts = written({KEY: TEXT, _SECOND_KEY: TEXT})
        self._text, self._next_key, self._last = _marks(texts, TEXT)
        self._other, _, _ = _marks(written({KEY: _NUMBER, _SECOND_KEY: _NUMBER}), str(_NUMBER))
        self._first_key = texts.partition(KEY)[0].rpartition(NAME)[2]
        self._between_calls = between_calls.removeprefix(self._text.closing)
        if not self._last.strip():
            raise ValueError("nothing marks the end of a call")
        self._end = pieces(self._last.strip())[0]
        no_fields = written({}).rpartition(NAME)[2]
        self._end_without_fields = no_fields[: no_fields.index(self._end) + len(self._end)]
        # If text opens with =" and a number with =, then " is the quote.
        has_quote = self._text.opening.startswith(self._other.opening)
        self._quote = self._text.opening.removeprefix(self._other.opening) if has_quote else ""
        self._opens_with_tag = bool(TAG.search(self._next_key + KEY + self._other.opening))
        self._escapes = _TO_ESCAPE not in written({KEY: _TO_ESCAPE})

    def read(self, reply: str, start: int, parameters: Parameters) -> tuple[dict[str, Any], int]:
        arguments = {}
        before_key, end = self._first_key, self._end_without_fields
        while field := _match(self._field(before_key, _WORD), reply, start):
            is_text = field["text"] is not None
            value, start = self._value(reply, field.end(), is_text, parameters)
            if self._text == self._other:
                value = parameters.value(field["key"], value)
            arguments[field["key"]] = value
            before_key, end = self._next_key, self._end
        if (ending := _match(loosely(end), reply, start)) is None:
            raise ValueError("the call is not closed")
        return arguments, ending.end()

    def next_call(self, named: str, reply: str, start: int) -> re.Match[str] | None:
        """The start of a call that follows directly, as `g` does in `[f(), g()]`."""
        separator = self._between_calls.lstrip().removeprefix(self._end)
        return _match(loosely(separator) + named, reply, start)

    def _field(self, before_key: str, key: str) -> str:
        """A regular expression for a field, up to where its value starts."""
        opening = f"(?P<text>{loosely(self._text.opening)})|{loosely(self._other.opening)}"
        return rf"{loosely(before_key)}\s*(?P<key>{key})\s*(?:{opening})"

    def _value(
        self, reply: str, start: int, is_text: bool, parameters: Parameters
    ) -> tuple[Any, int]:
        """The shortest value that can be decoded, and where its closing mark ends."""
        marks = self._text if is_text else self._other
        for candidate in self._closings(reply, start, is_text, parameters):
            text = reply[start : candidate.start()]
            text = text.removeprefix(marks.opening[len(marks.opening.rstrip()) :])
            text = text.removesuffix(marks.closing[: -len(marks.closing.lstrip())])
            try:
                return self._decoded(text, is_text), candidate.end()
            except ValueError:
                continue
        raise ValueError("a value is not closed")

    def _closings(
        self, reply: str, start: int, is_text: bool, parameters: Parameters
    ) -> Iterator[re.Match[str]]:
        """The marks that may close the value at `start`, the likeliest first."""
        marks = self._text if is_text else self._other
        closing = loosely(marks.closing)
        if not TAG.search(marks.closing):
            # A quote or a comma may be part of the value. What follows it tells if it is.
            is_verbatim = is_text and not self._escapes
            key = _one_of(parameters.names) if is_verbatim else _WORD
            next_field = self._field(self._next_key, key)
            next_call = rf"{loosely(self._between_calls)}\s*{_WORD}\s*{loosely(self._first_key)}"
            closing += rf"(?=\s*(?:{next_field}|{next_call}|{loosely(self._last)}))"
        elif self._opens_with_tag and (matching := self._matching_tag(reply, start, closing)):
            yield matching
        yield from re.compile(closing).finditer(reply, start)

    def _matching_tag(self, reply: str, start: int, closing: str) -> re.Match[str] | None:
        """The closing tag that pairs with the value's opening, and that the call goes on from.

        The value may quote whole fields, or a closing tag alone. But if a field opens after such a
        tag, the call is more likely malformed, and the value must not swallow that field.
        """
        field = self._field(self._next_key, _WORD)
        depth, has_lone_tag = 0, False
        for mark in re.compile(f"(?P<closing>{closing})|{field}").finditer(reply, start):
            if mark["closing"] is None:
                if has_lone_tag:
                    return None
                depth += 1
            elif depth:
                depth -= 1
            elif _match(f"(?:{field}|{loosely(self._end)})", reply, mark.end()):
                return mark
            else:
                has_lone_tag = True
        return None

    def _decoded(self, text: str, is_text: bool) -> Any:
        if is_text:
            return _text_literal(text, self._quote) if self._escapes else text
        try:
            return literal(text)
        except ValueError:
            if not TAG.match(self._quote):
                raise
            return literal(with_json_quotes(text, self._quote))


def _text_literal(text: str, quote: str) -> str:
    quote = quote or '"'
    if not isinstance(value := literal(quote + text + quote), str):
        raise ValueError("the quotes hold more than one text")
    return value


def _marks(call: str, value: str) -> tuple[_Marks, str, str]:
    """From a call with two fields: a value's marks, and what follows the first and the last value."""
    before, between, after = call.split(value)
    before_next_key = between.partition(_SECOND_KEY)[0]
    closing = common_start(before_next_key, after)
    marks = _Marks(before.rpartition(KEY)[2], closing)
    return marks, before_next_key.removeprefix(closing), after.removeprefix(closing)


def _before_name(text: str) -> str:
    """The fixed text before the tool's name. Of a name that is written twice, the second counts."""
    return text.rpartition(NAME)[0].rpartition(NAME)[2]


def _match(pattern: str, reply: str, start: int) -> re.Match[str] | None:
    return re.compile(rf"\s*{pattern}").match(reply, start)


def _one_of(names: Sequence[str]) -> str:
    longest_first = sorted(names, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
