"""Containers, of which the program and its tests each hold a copy that is kept up to date.

A container crosses in two steps, so that it can hold itself: it is made empty, and then filled.
A *record* counts as a container too. That is an object of a class that both sides know, such as the
node of a linked list, and its contents are its attributes.
"""

import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from typing import Any

_MAPPINGS = (dict, Counter, OrderedDict, defaultdict)
_SEQUENCES = (list, deque, bytearray)
TYPES: dict[str, type] = {kind.__name__: kind for kind in (*_MAPPINGS, *_SEQUENCES, set)}


@dataclass(slots=True)
class Shared:
    """A container, and what it held when the other side last heard of it."""

    container: Any
    known: Sequence[Any] = ()

    def has_changed(self) -> bool:
        now = contents(self.container)
        same = operator.eq if _is_array(self.container) else operator.is_
        return len(now) != len(self.known) or not all(map(same, now, self.known))

    def is_unused(self) -> bool:
        """Whether nothing else refers to the container. Lists cannot have weak references."""
        return sys.getrefcount(self.container) <= 2  # This object's, and the argument's.


def describe(value: Any) -> list[Any] | None:
    """What `make_empty` needs to make the like of `value`, or None if it is no built-in container."""
    kind = type(value)
    if kind is defaultdict:
        return ["defaultdict", value.default_factory]
    if kind is deque:
        return ["deque", (), value.maxlen]
    if TYPES.get(kind.__name__) is kind:
        return [kind.__name__]
    if _is_array(value) and value.dtype.kind != "V":
        return ["ndarray", value.shape, value.dtype.str]
    return None


def make_empty(kind: str, *arguments: Any) -> Any:
    maker = import_module("numpy").zeros if kind == "ndarray" else TYPES[kind]
    return maker(*arguments)


def contents(container: Any) -> list[Any]:
    """The items in one flat list. Keys and values take turns."""
    kind = type(container)
    if kind in _SEQUENCES or kind is set:
        return list(container)
    if _is_array(container):
        return list(container.flat) if container.dtype.hasobject else [container.tobytes()]
    mapping = container if kind in _MAPPINGS else vars(container)
    return list(chain.from_iterable(mapping.items()))


def fill(container: Any, items: list[Any]) -> None:
    kind = type(container)
    if kind in _SEQUENCES or kind is set:
        container.clear()
        (container.update if kind is set else container.extend)(items)
    elif _is_array(container):
        _fill_array(container, items)
    else:
        mapping = container if kind in _MAPPINGS else vars(container)
        mapping.clear()
        for key, item in zip(items[::2], items[1::2], strict=True):
            # An attribute must not hide a method, which the tests may rely on.
            if mapping is container or not callable(getattr(kind, key, None)):
                mapping[key] = item


def _fill_array(array: Any, items: list[Any]) -> None:
    if array.dtype.hasobject:
        for index, item in enumerate(items):
            array.flat[index] = item
    elif array.size:
        array.flat = import_module("numpy").frombuffer(items[0], array.dtype)


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
