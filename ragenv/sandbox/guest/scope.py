"""The names that tests can use without defining them, and the module `solution`."""

import builtins
import importlib
import math
import re
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from .tests_side import TestsSide

SUPPLIED = {
    each.__name__: each for each in (math.isclose, Counter, OrderedDict, defaultdict, deque)
}
"""Tests often leave it to the program to import these, and it must not supply its own."""

_ATTRIBUTE = re.compile(r"(?<![\w.])([a-z]\w*)\.([A-Za-z]\w*)")
_PACKAGES = {"np": "numpy", "numpy": "numpy", "sympy": "sympy", "pytest": "pytest"}


class Scope(dict[str, Any]):
    """Serves as the tests' `__builtins__`, so Python asks it for each name that they lack.

    Python's own names come before the program's, except for those that the task is to define.
    """

    def __init__(self, side: TestsSide, to_define: list[str]) -> None:
        super().__init__(__import__=__import__)
        self._side = side
        self._to_define = to_define
        self._wanted: dict[str, set[str]] = {}
        """For each module that the tests seem to use, the attributes that they use."""
        self.called: set[str] = set()
        """The functions of the module `solution` that the tests call."""
        self.missing: list[str] = []
        """The names that nothing defines. A test that meets one fails, even if it expects an error."""

    def note(self, code: str) -> None:
        """Note which modules `code` uses, so that the program cannot pass off its own as `math`."""
        self.called.update(re.findall(r"(?<![\w.])solution\.(\w+)\(", code))
        for name, attribute in set(_ATTRIBUTE.findall(code)):
            if name in _PACKAGES or name in sys.stdlib_module_names:
                self._wanted.setdefault(name, set()).add(attribute)

    def __missing__(self, name: str) -> Any:
        if name not in self._to_define:
            for names in (vars(builtins), SUPPLIED):
                if name in names:
                    return names[name]
            if module := self._module(name):
                return module
        try:
            return self._side.take(name)
        except AttributeError:
            self.missing.append(name)
            raise KeyError(name) from None

    def _module(self, name: str) -> types.ModuleType | None:
        """`datetime.date` means the module, whereas `datetime.now` means the program's import."""
        if name not in self._wanted:
            return None
        try:
            module = importlib.import_module(_PACKAGES.get(name, name))
        except ImportError:
            return None
        return module if any(hasattr(module, each) for each in self._wanted[name]) else None


def solution_module(side: TestsSide, scope: Scope) -> types.ModuleType:
    class Solution(types.ModuleType):
        # The program's names are in scope already. `import *` would let it replace the tests' own.
        __all__ = ()

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            try:
                return side.take(name)
            except AttributeError:
                if name in scope.called:
                    scope.missing.append(name)
                raise

        def __setattr__(self, name: str, value: Any) -> None:
            side.ask("set global", name, value)

        def __delattr__(self, name: str) -> None:
            side.ask("delete global", name)

    return Solution("solution")
