"""Validated settings, with errors that name the key and the nearest known one."""

import contextlib
import itertools
import os
import re
import shlex
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ragenv.errors import UsageError, suggest

UNKNOWN = "Unknown setting"
MAX_MISTAKES = 60

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)
]
"""One name, or a list of them."""
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}


def plain_url(url: str) -> str:
    """`url`, if it holds no password and no query. The error does not repeat it, as it may hold a key."""
    with contextlib.suppress(ValueError):  # From a port that is no number.
        if re.fullmatch(r"https?://[^/@\s?#]+(/[^\s?#]*)?", url) and url.isprintable():
            address = urlsplit(url)
            if address.hostname and address.port != 0:
                return url
    raise ValueError("it must be like http://host:port/v1, with no password and no query.")


Url = Annotated[str, AfterValidator(plain_url)]
"""Settings are stored, so an address may hold no password and no query."""


class Mistakes(UsageError):
    """Everything that is wrong with some settings, one mistake to a line."""

    def __init__(self, lines: Iterable[str] | str) -> None:
        given = lines.split("\n") if isinstance(lines, str) else lines  # A copy is made from text.
        self.lines = list(itertools.islice(given, MAX_MISTAKES + 1))
        if len(self.lines) > MAX_MISTAKES:
            self.lines[-1] = "There are more mistakes."
        super().__init__("\n".join(self.lines))


class Needs:
    """Marks a setting or a section that has an effect only if `key` is on, or has one of `values`."""

    def __init__(self, key: str, *values: object) -> None:
        self.key, self.values = key, values

    def why_no_effect(self, value: object) -> str | None:
        if not self.values:
            return None if value else f"without {self.key}"
        is_users_function = ":" in str(value) or "." in str(value)  # It may read any setting.
        return None if value in self.values or is_users_function else f"with {self.key}={value}"


class Unless(Needs):
    """Marks a setting or a section that has no effect if `key` is on, or has one of `values`."""

    def why_no_effect(self, value: object) -> str | None:
        if not self.values:
            return f"with {self.key}" if value else None
        return f"with {self.key}={value}" if value in self.values else None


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
            lines = (line for each in error.errors() for line in _explain(cls, dict(each)))
            raise Mistakes(lines) from None

    @classmethod
    def refuse_unknown(cls, keys: Iterable[str]) -> None:
        if unknown := set(keys) - set(cls.model_fields):
            raise Mistakes(_unknown(key, _keys(cls, [])) for key in sorted(unknown))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        if not changes:
            return self
        return self.parse({**self.model_dump(exclude_unset=True), **changes})

    def without_effect(self, keys: Iterable[str]) -> Iterator[str]:
        """A sentence for each of the dotted `keys` whose `Needs` or `Unless` leaves it no effect."""
        for key in keys:
            marks = [mark for mark in _marks(self, key.split(".")) if mark.key != key]
            reasons = (mark.why_no_effect(attrgetter(mark.key)(self)) for mark in marks)
            if reason := next(filter(None, reasons), None):
                yield f"{key} has no effect {reason}."


def _marks(settings: object, path: list[str]) -> Iterator[Needs]:
    """Those of a setting's section, and then its own."""
    if (
        path
        and isinstance(settings, Settings)
        and (field := type(settings).model_fields.get(path[0]))
    ):
        yield from (mark for mark in field.metadata if isinstance(mark, Needs))
        yield from _marks(getattr(settings, path[0]), path[1:])


def _explain(root: type[Settings], mistake: dict[str, Any]) -> Iterator[str]:
    path = [str(part) for part in mistake["loc"]]
    key = ".".join(path)
    if mistake["type"] == "extra_forbidden":
        known = _keys(root, path)
        yield from (_unknown(each, known) for each in _leaves(key, mistake["input"]))
    elif mistake["type"] == "value_error":
        yield f"{key}: {mistake['ctx']['error']}" if key else str(mistake["ctx"]["error"])
    elif mistake["type"] == "missing":
        yield f"{key} is required."
    else:
        yield f"{key}={mistake['input']!r}: {mistake['msg']}."


def _leaves(key: str, value: object) -> Iterator[str]:
    """Names `trian.groups`, and not only `trian`."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key


def _unknown(key: str, known: list[str]) -> str:
    same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
    if same_name:
        return f"{UNKNOWN} '{key}'. Did you mean {' or '.join(map(repr, sorted(same_name)))}?"
    return f"{UNKNOWN} '{key}'. {suggest(key, known, list_all=len(known) <= 30)}".rstrip()


def _keys(kind: Any, path: list[str]) -> list[str]:
    """The dotted keys below `kind`. `path` supplies a mapping's key, such as TAG in `envs.TAG.id`."""
    if isinstance(kind, types.GenericAlias) and typing.get_origin(kind) is dict and path:
        return [f"{path[0]}.{key}" for key in _keys(typing.get_args(kind)[1], path[1:])]
    if isinstance(kind, types.UnionType):
        return [key for member in typing.get_args(kind) for key in _keys(member, path)]
    if not (isinstance(kind, type) and issubclass(kind, Settings)):
        return []
    keys = []
    for name, field in kind.model_fields.items():
        nested = _keys(field.annotation, path[1:] if path[:1] == [name] else [])
        keys += [f"{name}.{key}" for key in nested] or [name]
    return keys


def as_words(command: object) -> object:
    """`"python 'my agent.py'"` -> `["python", "my agent.py"]`. A list stays as it is."""
    if isinstance(command, list | tuple):
        return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in command]
    if not isinstance(command, str):
        return command
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"The command {command} cannot be read: {error}.") from None
    if operators := _SHELL_OPERATORS.intersection(words):
        raise UsageError(f"No shell runs the command, so {min(operators)} needs sh -c '...'.")
    return words


Command = Annotated[tuple[str, ...], BeforeValidator(as_words), Field(min_length=1)]
"""No shell runs a command, so it is kept as a list of words."""
