"""Lets tests in one sandbox use a program that lives in another.

The program never sees a test, and cannot reach the verdict. Values cross as plain data, rebuilt
from built-in types, so the program's own `__eq__` never takes part in an assert. Any other object
stays with the program, and the tests get a `Remote` that equals only itself.
"""

import builtins
import contextlib
import importlib
import math
import operator
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from functools import partialmethod
from typing import Any

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "int": lambda text: int(text, 16),
    "float": float.fromhex,
    "complex": complex,
    "bytes": bytes.fromhex,
    "Fraction": Fraction,
    "Decimal": Decimal,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "range": lambda text: range(*map(int, text.split())),
}
_OPERATIONS: dict[str, Callable[..., object]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getitem": operator.getitem,
    **{function.__name__: function for function in (getattr, setattr, len, iter, next, str, bool)},
}


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """`(1, "a")` -> `["tuple", [["int", "0x1"], "a"]]`. `refer` numbers what is not plain data."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, dict):
        pairs = [[encode(part, refer) for part in pair] for pair in value.items()]
        return ["Counter" if isinstance(value, Counter) else "dict", pairs]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, float | bytes):
        return ["float" if isinstance(value, float) else "bytes", value.hex()]
    if type(value) in (complex, Fraction, Decimal, date, datetime):
        return [type(value).__name__, str(value)]
    if isinstance(value, range):
        return ["range", f"{value.start} {value.stop} {value.step}"]
    return ["object", refer(value)]


def decode(data: Any, resolve: Callable[[int], Any]) -> Any:
    if data is None or isinstance(data, bool | str):
        return data
    kind, content = data
    if kind in ("dict", "Counter"):
        items = {decode(key, resolve): decode(item, resolve) for key, item in content}
        return items if kind == "dict" else Counter(items)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(item, resolve) for item in content)
    return resolve(int(content)) if kind == "object" else _FROM_TEXT[kind](content)


class Objects:
    """The program's side: answers the tests' requests, and keeps the objects they refer to."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._objects: dict[int, Any] = {}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            operands = decode(request["operands"], self._objects.__getitem__)
            if request["op"] == "global":
                value = self._namespace[operands[0]]
            else:
                value = _OPERATIONS[request["op"]](*operands)
            changed = operands[1] if request["op"] == "call" else []
            return {"value": encode([value, changed], self._refer)}
        except BaseException as error:
            kinds = type(error).__mro__
            return {"raised": next(k.__name__ for k in kinds if k.__module__ == "builtins")}

    def _refer(self, value: Any) -> int:
        self._objects[id(value)] = value
        return id(value)


class Tester:
    """The tests' side. A name that the tests do not define is fetched from the program."""

    def __init__(self, ask: Callable[[dict[str, Any]], Any]) -> None:
        self._ask = ask
        self._remotes: dict[int, Remote] = {}
        self._namespace: dict[str, Any] = _Namespace(self)

    def passes(self, request: dict[str, Any]) -> bool:
        names = self._namespace
        code = request["code"]
        entry_point = request["entry_point"]
        try:
            with contextlib.suppress(SyntaxError):  # A stub may end in a function with no body.
                exec(request["setup"], names)
            if entry_point:
                names[entry_point] = self.apply("global", entry_point)
            # The program must not be able to pass off its own object as `math` or `np`.
            for name in set(re.findall(r"(?<![\w.])([a-z]\w*)\.", code)) - set(names):
                if name in sys.stdlib_module_names or name in ("np", "numpy"):
                    with contextlib.suppress(ImportError):
                        names[name] = importlib.import_module("numpy" if name == "np" else name)
            exec(code, names)
        except BaseException:
            return False
        return True

    def apply(self, operation: str, *operands: Any) -> Any:
        reply = self._ask({"op": operation, "operands": encode(list(operands), _number)})
        if "value" not in reply:
            kind: Any = getattr(builtins, str(reply.get("raised")), None)
            is_exception = isinstance(kind, type) and issubclass(kind, Exception)
            raise kind if is_exception else RuntimeError
        value, changed = decode(reply["value"], self._remote)
        if operation == "call" and value is None:  # It may have worked in place, as a sort does.
            for before, after in zip(operands[1], changed, strict=False):
                _copy_into(before, after)
        return value

    def _remote(self, number: int) -> "Remote":
        return self._remotes.setdefault(number, Remote(self, number))


class _Namespace(dict[str, Any]):
    def __init__(self, tester: Tester) -> None:
        # Tests often leave it to the program to import these, and it must not supply its own.
        helpers = (math.isclose, Counter, OrderedDict, defaultdict, deque)
        super().__init__({helper.__name__: helper for helper in helpers}, __name__="tests")
        self._tester = tester

    def __missing__(self, name: str) -> Any:
        if hasattr(builtins, name):
            raise KeyError(name)
        return self._tester.apply("global", name)


def _forward(remote: "Remote", operation: str, *operands: Any) -> Any:
    return remote._ragenv_tester.apply(operation, remote, *operands)


class Remote:
    """Stands for one of the program's objects, and forwards each operation to it."""

    def __init__(self, tester: Tester, number: int) -> None:
        vars(self).update(_ragenv_tester=tester, _ragenv_number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _forward(self, "call", arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return _forward(self, "getattr", name)

    __setattr__: Any = partialmethod(_forward, "setattr")
    __getitem__: Any = partialmethod(_forward, "getitem")
    __len__: Any = partialmethod(_forward, "len")
    __iter__: Any = partialmethod(_forward, "iter")
    __next__: Any = partialmethod(_forward, "next")
    __str__: Any = partialmethod(_forward, "str")
    __bool__: Any = partialmethod(_forward, "bool")


def _copy_into(target: Any, source: Any) -> None:
    if type(target) is type(source) and type(target) in (list, dict, set):
        target.clear()
        if isinstance(target, list):
            target.extend(source)
        else:
            target.update(source)


def _number(value: Any) -> int:
    if not isinstance(value, Remote):
        raise TypeError(f"A test cannot pass a {type(value).__name__} to the program.")
    return int(value._ragenv_number)
