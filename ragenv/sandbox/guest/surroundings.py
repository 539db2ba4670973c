"""What a test changes around the program, and would share with it if both ran in one process."""

import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from os import getcwd  # By name, since a test may patch the module.
from typing import Any

_DOTTED_NAME = re.compile(r"""["']([a-z_][\w.]*)\.\w+["']""")
_FIRST_ARGUMENT = re.compile(r"(?:setattr|object)\(\s*([a-z_][\w.]*)")
_GENERATORS = ("random", "numpy.random")


class Surroundings:
    """Notes patched functions, standard input, the folder, variables and seeds."""

    def __init__(self) -> None:
        self._originals: dict[str, dict[str, Any]] = {}
        self._seeds: list[tuple[str, Any]] = []
        self._has_logs = False
        self._watches_variables = False
        self._told: dict[str, Any] = {"patches": (), "folder": _folder(), "records": ()}
        self.plain_stdin = sys.stdin
        """Standard input as it is unless a test replaces it."""

    def watch(self, code: str) -> None:
        """Watch what `code` mentions. To watch everything would slow every call."""
        self._has_logs |= bool(re.search("caplog|assertLogs|assertNoLogs|logging", code))
        self._watches_variables |= "env" in code
        named = {"builtins"} if "builtins" in code else set()
        if "patch" in code:
            named.update(_DOTTED_NAME.findall(code), _FIRST_ARGUMENT.findall(code))
        for name in named - {"sys", *self._originals}:
            if name.partition(".")[0] in sys.stdlib_module_names:
                with contextlib.suppress(ImportError):
                    self._originals[name] = dict(vars(importlib.import_module(name)))
        if "seed" in code:
            for name in filter(sys.modules.__contains__, _GENERATORS):
                module = sys.modules[name]
                vars(module)["seed"] = functools.partial(self._seed, name, module.seed)

    def changes(self, records: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
        """What is different since the last call, by subject."""
        now = {"records": records, "folder": _folder(), "logging": self._has_logs}
        if self._watches_variables:
            now["variables"] = tuple(os.environ.items())
        changed = [(key, value) for key, value in now.items() if self._told.get(key) != value]
        patches = self._patches()
        if _identities(patches) != _identities(self._told["patches"]):
            changed.append(("patches", patches))
        self._told.update(changed)
        seeds, self._seeds = self._seeds, []
        return (*changed, *(("seed", seed) for seed in seeds))

    def _patches(self) -> tuple[tuple[str, str, Any], ...]:
        patches = [
            (module, name, value)
            for module, originals in self._originals.items()
            for name, value in vars(sys.modules[module]).items()
            if originals.get(name, value) is not value and callable(value) and name != "seed"
        ]
        patches.append(("sys", "argv", sys.argv))
        if sys.stdin is not self.plain_stdin:
            patches.append(("sys", "stdin", sys.stdin))
        return tuple(patches)

    def _seed(self, name: str, seed: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        seed(*arguments, **keywords)
        self._seeds.append((name, (*arguments, *keywords.values())))


def _folder() -> str:
    with contextlib.suppress(OSError):  # The test may have removed it.
        return getcwd()  # noqa: PTH109
    return "."


def _identities(patches: tuple[tuple[str, str, Any], ...]) -> list[tuple[str, str, int]]:
    return [(module, name, id(value)) for module, name, value in patches]
