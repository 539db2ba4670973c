"""Proxies: each stands for an object or a class on the other side, and forwards what is done to it.

A proxy's class mirrors the real one, with the same name and bases, so `isinstance` and `except` work
as usual. It has only those special methods that the real class has.
"""

import re
import types
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

ARITHMETIC = [
    f"__{form}{name}__"
    for name in "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()  # noqa: SIM905
    for form in ("", "r", "i")
]
ORDERINGS = ["__lt__", "__le__", "__gt__", "__ge__"]
_OTHERS = """eq call getitem setitem delitem contains len iter next reversed bool str repr format int
float complex index bytes round floor ceil trunc abs neg pos invert enter exit await aenter aexit
aiter anext fspath copy deepcopy"""
SPECIAL_METHODS = frozenset([*ARITHMETIC, *ORDERINGS, *(f"__{name}__" for name in _OTHERS.split())])
PLAIN_BASES = (int, float, str, bytes, tuple, frozenset)
"""The proxy for an instance of one of these holds a copy of its value, and compares as that does."""
PASSES_FOR = {kind.__name__: kind for kind in (list, dict, set, types.GeneratorType, re.Match)}
"""`isinstance` takes a proxy for one of these if its object is one."""

_READABLE = re.compile("__(name|qualname|doc|wrapped|members|annotations|dict)__")


class ProxyClass(type):
    """The type of a class that mirrors one on the other side."""

    _ragenv_peer: Any

    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        if "_ragenv_peer" in body:
            return super().__new__(cls, name, bases, body)
        base = next(base for base in bases if isinstance(base, ProxyClass))
        return base._ragenv_peer.subclass(name, bases, body)

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        return cls._ragenv_peer.ask("call", cls, arguments, tuple(keywords.items()))

    def __getattr__(cls, name: str) -> Any:
        return _get(cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        cls._ragenv_peer.ask("setattr", cls, name, value)

    def __delattr__(cls, name: str) -> None:
        cls._ragenv_peer.ask("delattr", cls, name)

    def __getitem__(cls, key: Any) -> Any:
        return cls._ragenv_peer.ask("getitem", cls, key)

    def __iter__(cls) -> Any:
        return iter(cls._ragenv_peer.ask("list", cls))

    def __len__(cls) -> int:
        return len(cls._ragenv_peer.ask("list", cls))

    def __bool__(cls) -> bool:
        return True


class Proxy:
    """The base of every mirrored class."""

    _ragenv_peer: Any

    def __getattr__(self, name: str) -> Any:
        return _get(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(self, BaseException) and name.startswith("__"):  # Such as its traceback.
            super().__setattr__(name, value)
        else:
            self._ragenv_peer.ask("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        self._ragenv_peer.ask("delattr", self, name)

    def __copy__(self) -> Any:
        return self._ragenv_peer.ask("copy", self)

    def __deepcopy__(self, memo: object) -> Any:
        return self._ragenv_peer.ask("deepcopy", self)


def mirror_class(
    peer: Any, name: str, bases: tuple[type, ...], methods: tuple[str, ...], like: str | None
) -> type:
    """`methods` are the special methods that the real class has. `like` is a key of `PASSES_FOR`."""
    bases = tuple(base for base in bases if base is not object)
    if not any(isinstance(base, ProxyClass) for base in bases):
        bases = (Proxy, *bases)
    forwarded = SPECIAL_METHODS.intersection(methods) - {"__copy__", "__deepcopy__"}
    if any(issubclass(base, PLAIN_BASES) for base in bases):
        forwarded &= {"__str__", "__repr__", "__format__"}
    body: dict[str, Any] = {method: _forwarder(method) for method in forwarded}
    body |= {key: property(partial(_get, name=key)) for key in ("__doc__", "__dict__")}
    if like:
        body["__class__"] = PASSES_FOR[like]
    if "__eq__" in forwarded:
        body |= {"__hash__": _hash, "__ne__": object.__ne__}
    if "__await__" in forwarded:
        body["__await__"] = _await
    if name == "coroutine":  # With these, asyncio takes the proxy for a coroutine.
        body |= {"send": _finish, "throw": _throw, "close": lambda self: None}
    if name == "function":
        body["__get__"] = lambda self, owner, _=None: (
            self if owner is None else types.MethodType(self, owner)
        )
    mirror: type = ProxyClass(name, bases, {**body, "_ragenv_peer": peer, "__module__": peer.other})
    return mirror


def _get(proxy: Any, name: str) -> Any:
    # Libraries probe for special attributes, such as `__array__`, and would act on the answer.
    if name.startswith("__") and name.endswith("__") and not _READABLE.fullmatch(name):
        raise AttributeError(name)
    return proxy._ragenv_peer.ask("getattr", proxy, name)


def _forwarder(method: str) -> Callable[..., Any]:
    def forward(self: Proxy, /, *arguments: Any, **keywords: Any) -> Any:
        return self._ragenv_peer.operate(self, method, arguments, keywords)

    return forward


def _hash(proxy: Proxy) -> int:
    if (number := proxy._ragenv_peer.hashes.get(id(proxy))) is None:
        raise TypeError(f"unhashable type: '{type(proxy).__name__}'")
    return int(number)


def _await(proxy: Proxy) -> Generator[None, None, Any]:
    yield from ()
    return proxy._ragenv_peer.ask("await", proxy)


def _finish(proxy: Proxy, _: object) -> None:
    raise StopIteration(proxy._ragenv_peer.ask("await", proxy))


def _throw(proxy: Proxy, error: BaseException, *_: object) -> None:
    raise error
