"""Turns the values that pass between a program and its tests into JSON, and back.

A value crosses in one of three ways:

- What never changes is copied (`values.py`).
- A container is copied, and each later message carries the changes to it (`containers.py`).
- Any other object stays where it is, and the other side gets a proxy (`proxies.py`).

Whatever crosses by the last two ways has a number, so that it is the same object when it comes back.
"""

import contextlib
import itertools
import sys
import types
from collections import deque
from enum import Enum
from typing import Any

from . import containers, proxies, values
from .containers import Shared

_AS_THEY_ARE = frozenset([type(None), bool, float, str])
_LARGEST_IN_JSON = 1 << 63
_NEVER_SENT = (types.TracebackType, types.FrameType, types.CodeType)
_DATA_TYPES = {**values.TYPES, **containers.TYPES}


class Codec:
    """One side's view of what has crossed. The two sides differ in the methods at the top."""

    shows_asserts = True
    """Whether the other side may read the message of an `AssertionError`."""

    def __init__(self, first_number: int) -> None:
        self._new_numbers = itertools.count(first_number, 2)  # The other side has those between.
        self._objects: dict[int, Any] = {}
        self._shared: dict[int, Shared] = {}
        self._numbers: dict[int, int] = {}
        """The number of each object and container, by its `id`."""
        self.hashes: dict[int, int | None] = {}
        """The hash of each proxy's object, if it has one, by the proxy's `id`."""
        self._unsent: deque[int] = deque()
        self._new: list[Any] = []

    def is_record(self, kind: type) -> bool:
        """Whether both sides know the class, so that its instances are copied."""
        raise NotImplementedError

    def record_class(self, name: str) -> type:
        raise NotImplementedError

    def library_name(self, value: Any) -> tuple[str, str] | None:
        """The module and name under which the other side should look up its own `value`."""
        raise NotImplementedError

    def from_library(self, module: str, name: str) -> Any:
        raise NotImplementedError

    def pack(self, value: Any) -> dict[str, Any]:
        """A message that holds `value`, and what has happened to shared containers meanwhile."""
        self._unsent.extend(n for n, shared in self._shared.items() if shared.has_changed())
        message = {"value": self._encode(value), "contents": []}
        while self._unsent:  # A queue, since a linked list is too deep for recursion.
            number = self._unsent.popleft()
            shared = self._shared[number]
            shared.known = containers.contents(shared.container)
            message["contents"].append([number, list(map(self._encode, shared.known))])
        message["new"], self._new = self._new, []
        message["unused"] = [n for n in list(self._shared) if self._forget_if_unused(n)]
        return message

    def unpack(self, message: dict[str, Any]) -> Any:
        for number, kind, *parts in message["new"]:
            self._make(number, kind, list(map(self._decode, parts)))
        for number, items in reversed(message["contents"]):  # Inner ones first, as keys need that.
            shared = self._shared[number]
            containers.fill(shared.container, list(map(self._decode, items)))
            shared.known = containers.contents(shared.container)
        value = self._decode(message["value"])
        for number in message["unused"]:
            self._forget(number)
        return value

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and abs(value) < _LARGEST_IN_JSON):
            return value
        if id(value) in self._numbers:
            return ["number", self._numbers[id(value)]]
        if kind in _NEVER_SENT:
            return None
        if description := containers.describe(value):
            return self._share(value, description)
        if copied := values.take_apart(value):
            return [copied[0], *map(self._encode, copied[1])]
        if issubclass(kind, type) and _DATA_TYPES.get(type_name := value.__name__) is value:
            return ["type", type_name]
        if name := self.library_name(value):
            return ["library", *name]
        if issubclass(kind, Enum) and self.is_record(kind):
            return ["member", kind.__name__, self._encode(value.value)]
        if self.is_record(kind) and not issubclass(kind, BaseException):
            return self._share(value, ["record", kind.__name__])
        if issubclass(kind, type) and self.is_record(value):
            return ["record", value.__name__]
        return self._lend(value)

    def _decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        kind, *parts = data
        if kind == "number":
            number = parts[0]
            return (
                self._shared[number].container if number in self._shared else self._objects[number]
            )
        if kind == "type":
            return _DATA_TYPES[parts[0]]
        if kind == "library":
            return self.from_library(*parts)
        if kind == "record":
            return self.record_class(parts[0])
        if kind == "member" and issubclass(members := self.record_class(parts[0]), Enum):
            return members(self._decode(parts[1]))
        return values.rebuild(kind, list(map(self._decode, parts)))

    def _introduce(self, value: Any, description: list[Any]) -> int:
        parts = list(map(self._encode, description[1:]))
        number = self._numbers[id(value)] = next(self._new_numbers)
        self._new.append([number, description[0], *parts])
        return number

    def _share(self, container: Any, description: list[Any]) -> list[Any]:
        number = self._introduce(container, description)
        self._shared[number] = Shared(container)
        self._unsent.append(number)
        return ["number", number]

    def _lend(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, type):
            description = _describe_class(value)
        elif isinstance(value, BaseException):
            # The text of a failed assert may quote what was expected.
            hidden = isinstance(value, AssertionError) and not self.shows_asserts
            arguments = () if hidden else _arguments_of(value)
            cause = value.__cause__ if value.__cause__ and not value.__cause__.__cause__ else None
            description = ["error", kind, arguments, tuple(vars(value).items()), cause]
        else:
            description = ["object", kind, _plain_value(value), _hash_of(value)]
        number = self._introduce(value, description)
        self._objects[number] = value
        return ["number", number]

    def _make(self, number: int, kind: str, parts: list[Any]) -> None:
        if number in self._objects or number in self._shared:
            raise ValueError("The number is in use.")
        made: Any
        if kind == "class":
            made = self._objects[number] = proxies.mirror_class(self, *parts)
        elif kind == "object":
            made = self._objects[number] = _make_proxy(*parts[:2])
            self.hashes[id(made)] = parts[2]
        elif kind == "error":
            made = self._objects[number] = _make_error(*parts)
        elif kind == "record":
            made = object.__new__(self.record_class(parts[0]))
            self._shared[number] = Shared(made)
        else:
            made = containers.make_empty(kind, *parts)
            self._shared[number] = Shared(made)
        self._numbers[id(made)] = number

    def _forget_if_unused(self, number: int) -> bool:
        if unused := self._shared[number].is_unused():
            self._forget(number)
        return unused

    def _forget(self, number: int) -> None:
        del self._numbers[id(self._shared.pop(number).container)]


def is_library(module: str) -> bool:
    """Whether both sides can import the module: it is neither the program nor a test."""
    return getattr(sys.modules.get(module), "__spec__", None) is not None


def has_plain_instances(kind: Any) -> bool:
    """Whether it is a class of this side's own code, whose instances hold only a `__dict__`."""
    bases = kind.__mro__[:-1] if type(kind) is type else ()
    is_plain = [not is_library(base.__module__) and "__slots__" not in vars(base) for base in bases]
    return bool(is_plain) and all(is_plain)


def can_be_shared(kind: Any) -> bool:
    """Whether a class that both sides define, as they do the setup's, can count as one class."""
    if not isinstance(kind, type) or isinstance(kind, proxies.ProxyClass):
        return False
    is_own = not is_library(kind.__module__)
    return has_plain_instances(kind) or (is_own and issubclass(kind, Enum | Exception))


def _describe_class(kind: type) -> list[Any]:
    def is_mirrored(base: type) -> bool:
        is_own = not is_library(base.__module__) and not isinstance(base, proxies.ProxyClass)
        return is_own or base in proxies.PLAIN_BASES or issubclass(base, BaseException)

    bases = tuple(filter(is_mirrored, kind.__mro__[1:]))
    methods = {name for base in kind.__mro__[:-1] for name in vars(base)} | {"__str__", "__repr__"}
    like = next((name for name, base in proxies.PASSES_FOR.items() if issubclass(kind, base)), None)
    return ["class", kind.__name__, bases, tuple(proxies.SPECIAL_METHODS & methods), like]


def _arguments_of(error: BaseException) -> tuple[Any, ...]:
    if isinstance(error, OSError) and error.filename is not None:
        return (error.errno, error.strerror, error.filename)
    return error.args


def _plain_value(value: Any) -> Any:
    """For an instance of a subclass of `int` or the like, its value as a plain `int`."""
    for base in proxies.PLAIN_BASES:
        if issubclass(type(value), base):
            return str.__str__(value) if base is str else base(value)
    return None


def _hash_of(value: Any) -> int | None:
    with contextlib.suppress(Exception):
        return hash(value)
    return None


def _make_proxy(kind: Any, plain: Any) -> Any:
    if type(kind) is not proxies.ProxyClass:  # Such as a bare `object()`.
        return object()
    base: Any = next((base for base in proxies.PLAIN_BASES if issubclass(kind, base)), None)
    return base.__new__(kind, plain) if base else object.__new__(kind)  # type: ignore[arg-type]


def _make_error(kind: Any, arguments: Any, attributes: Any, cause: Any) -> BaseException:
    if not issubclass(kind, BaseException):
        raise TypeError("This is no exception.")
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = built_in.__new__(kind, *arguments)
    with contextlib.suppress(TypeError):
        built_in.__init__(error, *arguments)
    if not isinstance(error, proxies.Proxy):
        vars(error).update((name, item) for name, item in attributes if not hasattr(kind, name))
    error.__cause__ = cause
    return error
