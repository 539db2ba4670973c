"""Validated settings, with errors that name the key and the nearest known one."""

import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ragenv.errors import UsageError, suggest


class Settings(BaseModel):
    """A frozen group of settings. Each field's docstring is its entry in the settings reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, raising `UsageError` with one line per mistake."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            lines = [_explain(cls, dict(mistake)) for mistake in error.errors()]
            raise UsageError("\n".join(lines)) from None

    @classmethod
    def refuse_unknown(cls, keys: Iterable[str]) -> None:
        for key in sorted(set(keys) - set(cls.model_fields)):
            raise UsageError(f"Unknown setting '{key}'. {suggest(key, _keys(cls, []))}")

    def updated(self, changes: Mapping[str, Any]) -> Self:
        if not changes:
            return self
        return self.parse({**self.model_dump(exclude_unset=True), **changes})

    def refuse_unused(self, names: set[str], because_of: str) -> None:
        """For validators: none of `names` may be given, since `because_of` leaves them idle."""
        fields = type(self).model_fields
        if idle := {name for name in names if getattr(self, name) != fields[name].default}:
            state = "with" if getattr(self, because_of) else "without"
            raise ValueError(f"{min(idle)} has no effect {state} {because_of}.")


def _explain(root: type[Settings], mistake: dict[str, Any]) -> str:
    path = [str(part) for part in mistake["loc"]]
    key = ".".join(path)
    if mistake["type"] == "extra_forbidden":
        value = mistake["input"]
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        known = _keys(root, path)
        same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
        if same_name:
            return f"Unknown setting '{key}'. Did you mean {' or '.join(map(repr, sorted(same_name)))}?"
        return f"Unknown setting '{key}'. {suggest(key, known)}"
    if mistake["type"] == "value_error":
        return f"{key}: {mistake['ctx']['error']}" if key else str(mistake["ctx"]["error"])
    if mistake["type"] == "missing":
        return f"{key} is required."
    return f"{key}={mistake['input']!r}: {mistake['msg']}."


def _keys(kind: Any, path: list[str]) -> list[str]:
    """The dotted keys below `kind`. The entries of a mapping take their name from `path`."""
    if isinstance(kind, types.GenericAlias) and typing.get_origin(kind) is dict and path:
        return [f"{path[0]}.{key}" for key in _keys(typing.get_args(kind)[1], path[1:])]
    if isinstance(kind, types.UnionType):
        return [key for each in typing.get_args(kind) for key in _keys(each, path)]
    if not (isinstance(kind, type) and issubclass(kind, Settings)):
        return []
    keys = []
    for name, field in kind.model_fields.items():
        below = _keys(field.annotation, path[1:] if path[:1] == [name] else [])
        keys += [f"{name}.{key}" for key in below] or [name]
    return keys
