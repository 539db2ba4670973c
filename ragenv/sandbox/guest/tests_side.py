"""The tests' side: it uses the program through proxies, and trusts nothing that the program says.

Two rules hold here. The program never decides a comparison with one of the tests' own values. And of
what the tests pass to it, the program reaches only the public parts, from which no path leads to the
tests' code.
"""

import contextlib
import logging
import socket
import sys
import types
import warnings
from collections.abc import Callable
from numbers import Number
from typing import Any

from . import proxies
from .codec import has_plain_instances, is_library
from .peer import Peer
from .proxies import Proxy, ProxyClass
from .surroundings import Surroundings

_TEST_RUNNERS = ("_pytest", "pytest", "pluggy", "unittest", "doctest", "bdb")
_OF_A_PLAIN_CLASS = ("__init__", "__repr__", "__str__")
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type)
_SUBTRACTIONS = ("__sub__", "__rsub__", "__isub__")
_MEASURES = ("__abs__", "__round__", "__float__", "__int__", "__pow__", "__bool__")


class TestsSide(Peer):
    other = "solution"
    shows_asserts = False

    def __init__(self, host: socket.socket) -> None:
        super().__init__(host, first_number=1)
        self.surroundings = Surroundings()
        self.records: dict[str, type] = {}
        """The classes of the tests whose instances are copied to the program, by name."""
        self.namespace: dict[str, Any] = {}
        """The tests' global variables."""
        self.has_used_program = False
        self._names_seen = 0
        self._named_classes: list[type] = []
        self._differences: list[Proxy] = []
        self.expects_stop_iteration = False
        self.operations |= {each.__name__: _public(each) for each in (getattr, setattr, delattr)}

    def ask(self, operation: str, *operands: Any) -> Any:
        try:
            return super().ask(operation, *operands)
        except StopIteration as stop:  # It would end `all(map(check, cases))` as a success.
            if self.expects_stop_iteration or (
                operation == "special" and operands[1] == "__next__"
            ):
                raise
            raise RuntimeError("The program raised StopIteration.") from stop

    def do(self, operation: str, target: Any, *operands: Any) -> Any:
        """The program may use only what the tests gave it.

        A value or a library's class of its own choice would give it tools such as `str.format`.
        """
        if isinstance(target, type):
            is_given = not is_library(target.__module__) and not isinstance(target, ProxyClass)
        else:
            number = self._numbers.get(id(target), 0)
            is_given = number % 2 == 1 and number in self._objects
        if not is_given or (operation == "special" and operands[0] not in proxies.SPECIAL_METHODS):
            raise AttributeError("The tests did not give the program this.")
        return super().do(operation, target, *operands)

    def take(self, name: str) -> Any:
        """The program's global variable of this name."""
        value = self.ask("global", name)
        self.has_used_program = True
        if isinstance(value, ProxyClass) and value not in self._named_classes:
            self._named_classes.append(value)
        return value

    def news(self) -> Any:
        # The program may need to make an object of a class before it has been given one.
        for value in list(self.namespace.values())[self._names_seen :]:
            if type(value) is type and not value.__name__.startswith("Test"):
                self.is_record(value)
        self._names_seen = len(self.namespace)
        return self.surroundings.changes(records=tuple(self.records))

    def take_news(self, news: Any, message: dict[str, Any]) -> None:
        for stream, text in zip((sys.stdout, sys.stderr), message["output"], strict=True):
            if text:
                stream.write(text)
        for subject, *details in news:
            if subject == "warning":
                warnings.warn(details[0], stacklevel=1)
            else:
                logging.getLogger(details[0]).log(details[1], "%s", details[2])

    def is_record(self, kind: type) -> bool:
        if self.records.get(kind.__name__) is kind:
            return True
        if has_plain_instances(kind) and not _has_behaviour(kind):
            return self.records.setdefault(kind.__name__, kind) is kind
        return False

    def record_class(self, name: str) -> type:
        return self.records[name]

    def library_name(self, value: Any) -> tuple[str, str] | None:
        """The program uses its own `len` or `math`, and so never holds one of this process's."""
        if isinstance(value, types.ModuleType):
            return (value.__name__ if is_library(value.__name__) else self.other), ""
        if not isinstance(value, _FUNCTIONS) or isinstance(value, ProxyClass):
            return None
        module, name = value.__module__ or "", value.__name__
        if is_library(module) and getattr(sys.modules[module], name, None) is value:
            is_own_class = isinstance(value, type) and not issubclass(value, BaseException)
            return None if is_own_class else (module, name)
        return None

    def from_library(self, module: str, name: str) -> Any:
        """Only exception classes are looked up, and none by which a test is skipped or ended."""
        if is_library(module) and module.partition(".")[0] not in _TEST_RUNNERS:
            kind = vars(sys.modules[module]).get(name)
            is_error = isinstance(kind, type) and issubclass(kind, Exception | SystemExit)
            if is_error and kind.__module__ == module:
                return kind
        return BaseException if name == "BaseException" else Exception

    def is_from_program(self, error: BaseException) -> bool:
        return self._numbers.get(id(error), 1) % 2 == 0

    def operate(
        self, proxy: Any, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if method == "__eq__":
            return self._equals(proxy, arguments[0])
        if method in ("__exit__", "__aexit__") and _is_failure(arguments[1]):
            return self._exit_after_failure(proxy, method)
        if method in _MEASURES and any(proxy is each for each in self._differences):
            raise TypeError("The program's object is no number.")
        if method == "__contains__" and not self._is_named(proxy):
            return any(item == arguments[0] for item in proxy)
        is_operator = method in proxies.ARITHMETIC or method in proxies.ORDERINGS
        if is_operator and not isinstance(arguments[0], Proxy):
            return self._operate_with_value(proxy, method, arguments)
        return super().operate(proxy, method, arguments, keywords)

    def subclass(self, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        """The class is made on the program's side, and its methods call back to the tests."""
        cell = body.pop("__classcell__", None)
        members = tuple((key, item) for key, item in body.items() if key != "__qualname__")
        made = self.ask("subclass", name, bases, members)
        if cell:
            cell.cell_contents = made
        return made

    def _equals(self, proxy: Proxy, other: Any) -> Any:
        if proxy is other:
            return True
        if not isinstance(other, Proxy):
            plain = self.ask("plain", proxy)
            return plain == other if type(plain) in (list, dict, set) else NotImplemented
        if type(plain := self.ask("plain", other)) in (list, dict, set) and plain:
            return proxy == plain
        # Between two of its own objects the program decides, unless it would say yes to any.
        if (verdict := super().operate(proxy, "__eq__", (other,), {})) is not True:
            return NotImplemented if verdict is NotImplemented else False
        with contextlib.suppress(Exception):
            altered = self.ask("altered", other)
            return super().operate(proxy, "__eq__", (altered,), {}) is not True or plain is not None
        return True

    def _operate_with_value(self, proxy: Proxy, method: str, arguments: tuple[Any, ...]) -> Any:
        """`Vector(1, 2) * 3` works, but no object can pass `abs(result - 1.5) < 1e-9`."""
        if method in proxies.ORDERINGS or not self._is_named(proxy):
            return NotImplemented
        result = super().operate(proxy, method, arguments, {})
        if method not in _SUBTRACTIONS or not isinstance(arguments[0], Number):
            return result
        if not isinstance(result, Proxy) or isinstance(result, proxies.PLAIN_BASES):
            return NotImplemented
        self._differences.append(result)
        return result

    def _exit_after_failure(self, proxy: Proxy, method: str) -> Any:
        """The program's context manager neither learns of a failed assert, nor can swallow it."""
        leaving = super().operate(proxy, method, (None, None, None), {})

        async def leave() -> None:
            await leaving

        return leave() if method == "__aexit__" else None

    def _is_named(self, proxy: Proxy) -> bool:
        """Whether the tests have asked for the object's class, and so expect such objects."""
        return isinstance(proxy, tuple(self._named_classes))


def _has_behaviour(kind: type) -> bool:
    return any(
        name not in _OF_A_PLAIN_CLASS and (callable(member) or not name.startswith("__"))
        for base in kind.__mro__[:-1]
        for name, member in vars(base).items()
    )


def _is_failure(error: BaseException | None) -> bool:
    """pytest's own failures are no `Exception`. A `NameError` is for what the program lacks."""
    is_ordinary = isinstance(error, Exception | SystemExit | None)
    return not is_ordinary or isinstance(error, AssertionError | NameError)


def _public(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Limits `getattr`, `setattr` or `delattr` to what a test can have meant the program to use."""

    def limited(target: Any, name: str, *value: Any) -> Any:
        kind = target if isinstance(target, type) else type(target)
        is_label = operation is getattr and name in ("__name__", "__qualname__", "__doc__")
        is_runners = any(
            base.__module__.partition(".")[0] in _TEST_RUNNERS and name in vars(base)
            for base in kind.__mro__
        )  # Such as a mock's `assert_called`.
        hides_method = operation is not getattr and callable(getattr(kind, name, None))
        is_private = name.startswith("_") and not is_label
        reads_attributes = issubclass(kind, str) and name.startswith("format")
        if type(name) is not str or is_private or is_runners or hides_method or reads_attributes:
            raise AttributeError(name)
        return operation(target, name, *value)

    return limited
