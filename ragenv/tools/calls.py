"""A tool call as an action: `{"name": ..., "arguments": {...}}`, bare or in `<tool_call>` tags."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ragenv.tools.protocol import CallError

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FORM = '{"name": NAME, "arguments": {...}}'

TAGGED = re.compile(rf"{OPEN}(.*?)(?:{CLOSE}|(?={OPEN})|\Z)", re.DOTALL)

_ATTEMPT = re.compile(rf"\s*(?:{OPEN}|\{{\s*[\"'])")
_DECODER = json.JSONDecoder(strict=False)  # Models write real line breaks inside code strings.


def is_call(action: str) -> bool:
    """Whether the action is meant as a call, well formed or not. Anything else is an answer."""
    return bool(_ATTEMPT.match(action))


def write_call(name: str, arguments: Mapping[str, Any], key: str = "arguments") -> str:
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def read_call(action: str) -> tuple[str, dict[str, Any]]:
    text = action.strip().removeprefix(OPEN).removesuffix(CLOSE).strip()
    if not text:
        raise CallError("a tool call is needed here, and there is none")
    call = _load(text, "the call")
    if not isinstance(call, dict):
        raise CallError(f"the call must be an object of the form {FORM}")
    if not isinstance(name := call.get("name"), str):
        raise CallError(f"the call has no name; its form is {FORM}")
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = _load(arguments or "{}", "arguments")
    if not isinstance(arguments, dict | None):
        raise CallError("arguments must be an object that gives each value its name")
    return name, arguments or {}


def split_objects(text: str) -> list[tuple[int, str]]:
    """Bare calls, one after another, each with its offset. What does not parse is a last one."""
    calls, at = [], 0
    while start := re.compile(r"[\s;,]*(?=\{)").match(text, at):
        try:
            _, at = _DECODER.raw_decode(text, start.end())
        except (ValueError, RecursionError):
            at = len(text)
        calls.append((start.end(), text[start.end() : at]))
    return calls


def _load(text: str, what: str) -> Any:
    try:
        # Half of a surrogate pair, which JSON can spell, could not be passed on to anything.
        whole = json.dumps(_DECODER.decode(text), ensure_ascii=False).encode(errors="replace")
        return json.loads(whole)
    except json.JSONDecodeError as error:
        raise CallError(f"{what} is not JSON: {error.msg} at character {error.pos}") from None
    except (ValueError, RecursionError):
        raise CallError(f"{what} is too large or too deeply nested") from None
