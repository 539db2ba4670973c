"""Keeps `${oc.env:NAME}` in settings that are stored, in place of the variable's value."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ragenv.config.loader import Layer, Reference, escape, interpolate

KeyPath = tuple[str | int, ...]
"""The keys and list positions that lead to one value in nested settings."""

_OPENING = re.compile(r"(\\*)\$\{")
"""After an even number of backslashes, it starts an interpolation. Otherwise it is text."""
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value that is neither a mapping nor a list, with its path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def map_leaves(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy of nested settings, with `change` applied to each of their `leaves`."""
    if isinstance(value, dict):
        return {key: map_leaves(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(path, value)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def variables_in(text: str) -> list[str]:
    return _VARIABLE.findall(text)


def references_in(layer: Layer) -> dict[KeyPath, Reference]:
    return {path: value for path, value in leaves(layer) if isinstance(value, Reference)}


def find_references(layer: Layer, defaults: Layer) -> dict[KeyPath, Reference]:
    """The settings that read an environment variable, directly or through another setting.

    `{"a": "${oc.env:KEY}", "b": "Bearer ${a}"}` gives `Bearer ${oc.env:KEY}` for `b`.
    """
    lookups: dict[str, str] = {}

    def mask(_: KeyPath, value: Any) -> Any:
        # Each lookup becomes an escaped marker, which interpolation passes on as text.
        for start, end in reversed(list(_interpolations(value))):
            if variables_in(value[start:end]):
                marker = rf"\${{lookup {len(lookups)}}}"
                lookups[marker] = value[start:end]
                value = value[:start] + marker + value[end:]
        return value

    masked = map_leaves(layer, mask)
    if not lookups:
        return {}
    found = {}
    for path, value in leaves(escape(interpolate(masked, defaults))):
        if isinstance(value, str) and any(marker in value for marker in lookups):
            for marker, lookup in lookups.items():
                value = value.replace(marker, lookup)
            found[path] = Reference(value)
    return found


def unresolved(stored: Layer) -> Layer:
    """What `dump` was given to write `stored`. No environment variable is read."""

    def read(_: KeyPath, value: Any) -> Any:
        if any(_interpolations(value)):
            return Reference(value)
        if not isinstance(value, str):
            return value
        return _OPENING.sub(lambda found: "\\" * (len(found[1]) // 2) + "${", value)

    layer: Layer = map_leaves(stored, read)
    return layer


def _interpolations(text: object) -> Iterator[tuple[int, int]]:
    """Where each outermost `${...}` starts and ends."""
    if not isinstance(text, str):
        return
    end = 0
    for opening in _OPENING.finditer(text):
        start = opening.end(1)
        if len(opening[1]) % 2 or start < end:
            continue
        depth, end = 1, opening.end()
        while depth and end < len(text):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            end += 1
        yield start, end
