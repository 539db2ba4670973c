"""Reads from a tool's JSON Schema whether an argument is text.

Some formats write 7 and "7" alike. A validator cannot say which is meant, since "3.10" is still
meant as text where it breaks a `pattern` or is missing from an `enum`. So only types count here.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ragenv.chat.call_formats.values import literal

_TYPE_NAMES = {
    str: "string", int: "number", float: "number", bool: "boolean", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip
_ANY_TYPE = frozenset(_TYPE_NAMES.values())

_Refs = tuple[str, ...]
"""The references that led to a schema. One that comes up again is a cycle, and is not followed."""


class Parameters:
    """A tool's parameters. A part of the schema that is malformed says nothing about them."""

    def __init__(self, schema: Any) -> None:
        root = schema if isinstance(schema, Mapping) else {}
        # An empty registry fetches nothing, so only references within the schema are followed.
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        self._objects = list(self._with_parts(root, ()))
        self.names = [name for each in self._objects for name in _field(each, "properties", dict)]

    def value(self, name: str, text: str) -> Any:
        """The value that `text` stands for. It stays text wherever the parameter may be text."""
        types = self._declared_types(name, text)
        if types and "string" in types:
            takes_any_text = "string" in (self._declared_types(name, text=None) or ())
            means_null = "null" in types and takes_any_text and text in ("null", "None")
            return None if means_null else text
        try:
            value = literal(text)
        except ValueError:
            return text
        return value if types is None or _TYPE_NAMES[type(value)] in types else text

    def _declared_types(self, name: str, text: str | None) -> frozenset[str] | None:
        """None if any type will do. A listed string counts only if it is `text`."""
        allowed = [self._types(schema, text, ()) for schema in self._schemas_of(name)]
        # One part of a schema may only describe a parameter to which another gives its type.
        declared = [types for types in allowed if types != _ANY_TYPE]
        return frozenset().union(*declared) if declared else None

    def _schemas_of(self, name: str) -> list[Any]:
        if name in self.names:
            return [_field(each, "properties", dict).get(name) for each in self._objects]
        schemas = [each.get("additionalProperties") for each in self._objects]
        for each in self._objects:
            schemas += _field(each, "patternProperties", dict).values()
        return schemas

    def _with_parts(self, schema: Any, refs: _Refs) -> Iterator[Mapping[str, Any]]:
        """`schema`, and all the schemas that it is put together from."""
        if isinstance(schema, Mapping):
            yield schema
            yield from self._with_parts(*self._referred_to(schema, refs))
            for keyword in ("allOf", "anyOf", "oneOf"):
                for part in _field(schema, keyword, list):
                    yield from self._with_parts(part, refs)

    def _types(self, schema: Any, text: str | None, refs: _Refs) -> frozenset[str]:
        """The types that `schema` allows for an argument that is written as `text`."""
        if not isinstance(schema, Mapping):
            return _ANY_TYPE
        target, longer_refs = self._referred_to(schema, refs)
        types = _own_types(schema, text) & self._types(target, text, longer_refs)
        for part in _field(schema, "allOf", list):
            types &= self._types(part, text, refs)
        for keyword in ("anyOf", "oneOf"):
            if choices := _field(schema, keyword, list):
                types &= frozenset().union(*(self._types(each, text, refs) for each in choices))
        return types | {"null"} if schema.get("nullable") is True else types  # OpenAPI's spelling.

    def _referred_to(self, schema: Mapping[str, Any], refs: _Refs) -> tuple[Any, _Refs]:
        if (ref := _field(schema, "$ref", str)) and ref not in refs:
            with contextlib.suppress(Unresolvable, AttributeError, TypeError, ValueError):
                return self._resolver.lookup(ref).contents, (*refs, ref)
        return None, refs


def _own_types(schema: Mapping[str, Any], text: str | None) -> frozenset[str]:
    """What `type`, `enum` and `const` allow. Of the strings that they list, only `text` counts."""
    declared = _field(schema, "type", list) or [schema.get("type")]
    types = frozenset(str(name).lower().replace("integer", "number") for name in declared)
    if not types <= _ANY_TYPE:
        types = _ANY_TYPE
    listed = [schema["const"]] if "const" in schema else _field(schema, "enum", list)
    if listed:
        possible = [each for each in listed if each == text or not isinstance(each, str)]
        types &= {_TYPE_NAMES[type(each)] for each in possible}
    return types


def _field(schema: Mapping[str, Any], keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is missing or is not of that `kind`."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
