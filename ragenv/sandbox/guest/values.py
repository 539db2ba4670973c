"""Values that never change, and so cross between a program and its tests as copies.

Each is taken apart into simpler values, and rebuilt by a trusted constructor. Nothing is unpickled
or evaluated, so a forged description can give only a wrong value or an error.
"""

import re
import sys
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from operator import attrgetter
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo")

# How to take each type apart, and how to rebuild it from the parts.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    int: (lambda value: [hex(value)], lambda text: int(text, 16)),
    bytes: (lambda value: [value.hex()], bytes.fromhex),
    tuple: (tuple, lambda *items: items),
    frozenset: (tuple, lambda *items: frozenset(items)),
    complex: (attrgetter("real", "imag"), complex),
    range: (attrgetter("start", "stop", "step"), range),
    slice: (attrgetter("start", "stop", "step"), slice),
    Fraction: (attrgetter("numerator", "denominator"), Fraction),
    Decimal: (lambda value: [str(value)], Decimal),
    date: (attrgetter(*_DATE), date),
    time: (attrgetter(*_TIME, "fold"), lambda *parts: time(*parts[:-1], fold=parts[-1])),
    datetime: (lambda value: [value.date(), value.timetz()], datetime.combine),
    timedelta: (attrgetter("days", "seconds", "microseconds"), timedelta),
    timezone: (lambda value: value.__getinitargs__(), timezone),
    ZoneInfo: (lambda value: [value.key], ZoneInfo),
    UUID: (lambda value: [value.hex], UUID),
    PosixPath: (lambda value: [str(value)], Path),
    PurePosixPath: (lambda value: [str(value)], PurePosixPath),
    re.Pattern: (attrgetter("pattern", "flags"), re.compile),
    type({}.keys()): (tuple, lambda *keys: dict.fromkeys(keys).keys()),
    type({}.values()): (tuple, lambda *items: dict(enumerate(items)).values()),
    type({}.items()): (tuple, lambda *pairs: dict(pairs).items()),
    type(...): (lambda _: [], lambda: ...),
    type(NotImplemented): (lambda _: [], lambda: NotImplemented),
}
TYPES = {kind.__name__: kind for kind in (*_TYPES, bool, float, str, object, type(None))}


def take_apart(value: Any) -> tuple[str, Sequence[Any]] | None:
    """The name of the value's kind and its parts, or None if it is of no kind that is copied."""
    kind = type(value)
    if kind in _TYPES:
        return kind.__name__, _TYPES[kind][0](value)
    numpy, sympy = sys.modules.get("numpy"), sys.modules.get("sympy")
    if numpy and issubclass(kind, numpy.generic) and not value.dtype.hasobject:
        return "numpy", [value.dtype.str, value.tobytes()]
    if (
        sympy
        and getattr(sympy, kind.__name__, None) is kind
        and isinstance(value, sympy.MatrixBase)
    ):
        return "sympy matrix", [value.rows, value.cols, *value]
    if sympy and issubclass(kind, sympy.Basic):
        return _formula_apart(value, sympy)
    return None


def rebuild(kind: str, parts: list[Any]) -> Any:
    if kind == "numpy":
        return import_module("numpy").frombuffer(parts[1], parts[0])[0]
    if kind.startswith("sympy"):
        return _formula(kind, parts, import_module("sympy"))
    return _TYPES[TYPES[kind]][1](*parts)


def _formula_apart(value: Any, sympy: Any) -> tuple[str, Sequence[Any]] | None:
    name = type(value).__name__
    if type(value) is sympy.Symbol and value.name.isidentifier():
        return "sympy symbol", [value.name, *value.assumptions0.items()]
    if value.is_Rational:
        return "sympy number", [Fraction(value.p, value.q)]
    if value.is_Float:
        return "sympy number", [float(value)]
    if getattr(sympy.S, name, None) is value:
        return "sympy constant", [name]
    is_public = getattr(sympy, name, None) is type(value)
    return ("sympy", [name, *value.args]) if is_public and value.args else None


def _formula(kind: str, parts: list[Any], sympy: Any) -> Any:
    """sympy evaluates any text that it is given in place of a formula, so it is given none."""
    first, *rest = parts
    if kind == "sympy symbol" and first.isidentifier():
        return sympy.Symbol(first, **dict(rest))
    if kind == "sympy number" and type(first) in (Fraction, float):
        return sympy.sympify(first)
    if kind == "sympy constant" and isinstance(constant := getattr(sympy.S, first), sympy.Basic):
        return constant
    if kind == "sympy matrix" and all(isinstance(part, sympy.Basic) for part in rest[1:]):
        return sympy.Matrix(int(first), int(rest[0]), rest[1:])
    function = getattr(sympy, first)
    if issubclass(function, sympy.Basic) and all(isinstance(part, sympy.Basic) for part in rest):
        return function(*rest)
    raise TypeError("This is no formula.")
