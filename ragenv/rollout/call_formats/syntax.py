"""Derives a parser of tool calls from the way that a chat template writes a few known ones.

Whatever stands around the known name, keys and values is the format's fixed text. For example:

    <call><function=NAME><parameter=KEY>TEXT</parameter></function></call>
    |-- first call-|    |first key|   | |   |-closing--||-- end --|
                                    opening

The arguments are either one JSON object, or a series of fields as they are here.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ragenv.rollout.call_formats.pieces import TAG, common_end, common_start, loosely, pieces
from ragenv.rollout.call_formats.values import literal, typed_by_schema, with_json_quotes
from ragenv.tools import calls

NAME, KEY, TEXT = "ragenv_tool", "ragenv_first", "RagenvText"
_SECOND_KEY, _NUMBER = "ragenv_second", 73737
_TO_ESCAPE = "a\\b\nc"
_WORD = r"[\w.-]+"
_BEFORE_OBJECT = re.compile(r"[^{]{0,100}(?=\{)")
_DECODER = json.JSONDecoder(strict=False)

Write = Callable[[Sequence[str]], str]
"""JSON actions -> the reply that makes those calls."""
_Parameters = Mapping[str, Mapping[str, Any]]
"""The schema of each of a tool's parameters."""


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
        parameters = {
            function["name"]: (function.get("parameters") or {}).get("properties") or {}
            for function in functions
        }
        # A mark as short as "[" also occurs in prose, so there only a known name makes a call.
        name = _WORD if len(self._first_call.strip()) > 3 else _one_of(list(parameters))
        named = rf"\s*(?P<name>{name})"
        any_call = (
            f"(?:{loosely(self._first_call)}|{loosely(self._later_call or self._first_call)})"
        )
        found: dict[int, str] = {}
        head = re.compile(loosely(self._first_call) + named).search(reply, start)
        while head:
            try:
                arguments, end = self._arguments(
                    reply, head.end(), parameters.get(head["name"], {})
                )
                found[head.start()] = calls.write_call(head["name"], arguments)
            except (ValueError, RecursionError):
                end = head.end()
                found[head.start()] = calls.OPEN + reply[head.start("name") :]
            adjoining = self._fields and self._fields.next_call(named, reply, end)
            head = adjoining or re.compile(any_call + named).search(reply, end)
        return found

    def _arguments(self, reply: str, start: int, parameters: _Parameters) -> tuple[Any, int]:
        """The arguments that follow a name, and where they end."""
        if self._fields:
            return self._fields.read(reply, start, parameters)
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
        self._escapes = _TO_ESCAPE not in written({KEY: _TO_ESCAPE})

    def read(self, reply: str, start: int, parameters: _Parameters) -> tuple[dict[str, Any], int]:
        arguments = {}
        before_key, end = self._first_key, self._end_without_fields
        while field := _match(self._field(before_key, _WORD), reply, start):
            is_text = field["text"] is not None
            value, start = self._value(reply, field.end(), is_text, parameters)
            if self._text == self._other:
                value = typed_by_schema(value, parameters.get(field["key"], {}))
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
        self, reply: str, start: int, is_text: bool, parameters: _Parameters
    ) -> tuple[Any, int]:
        """The shortest value that can be decoded, and where its closing mark ends."""
        marks = self._text if is_text else self._other
        closing = loosely(marks.closing)
        if not TAG.search(marks.closing):
            # A quote or a comma may be part of the value. What follows it tells if it is.
            is_verbatim = is_text and not self._escapes
            next_field = self._field(self._next_key, _one_of(parameters) if is_verbatim else _WORD)
            next_call = rf"{loosely(self._between_calls)}\s*{_WORD}\s*{loosely(self._first_key)}"
            closing += rf"(?=\s*(?:{next_field}|{next_call}|{loosely(self._last)}))"
        for candidate in re.compile(closing).finditer(reply, start):
            text = reply[start : candidate.start()]
            text = text.removeprefix(marks.opening[len(marks.opening.rstrip()) :])
            text = text.removesuffix(marks.closing[: -len(marks.closing.lstrip())])
            try:
                return self._decoded(text, is_text), candidate.end()
            except ValueError:
                continue
        raise ValueError("a value is not closed")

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


def _one_of(names: Sequence[str] | _Parameters) -> str:
    longest_first = sorted(names, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
