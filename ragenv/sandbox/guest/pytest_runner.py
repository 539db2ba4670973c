"""Has pytest collect and run a task's tests, one at each request of the host.

The tests share a folder with the program. So they are never written to a file, and nothing in that
folder is imported or read as configuration.
"""

import contextlib
import functools
import inspect
import linecache
import os
import socket
import sys
import types
import unittest
from collections.abc import Generator
from importlib.machinery import FileFinder
from pathlib import Path
from typing import Any, NoReturn

import pytest

from . import rewriting, wire
from .codec import can_be_shared, is_library
from .proxies import Proxy, ProxyClass
from .scope import Scope, solution_module
from .tests_side import TestsSide

_FILE = "/test_solution.py"
_UNUSED_PLUGINS = """assertion cacheprovider doctest faulthandler junitxml pastebin setuponly setupplan
stepwise terminal terminalprogress threadexception unraisableexception warnings"""
_OPTIONS = [
    *(
        "-c",
        os.devnull,
        "--rootdir=/",
        "--noconftest",
        "--disable-plugin-autoload",
        "--capture=sys",
    ),
    *("-o", "empty_parameter_set_mark=fail_at_collect"),
    *(f"-pno:{name}" for name in _UNUSED_PLUGINS.split()),
]


class _Plugin:
    """Notes why a test did not pass. A test that is skipped as it runs has not passed."""

    def __init__(self) -> None:
        self.failure = ""
        self.helpers: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> list[Any] | None:
        """What the tests import is no test of theirs, whatever its name."""
        if isinstance(obj, Proxy | ProxyClass):
            return []
        if not isinstance(collector, pytest.Module):
            return None
        is_imported = inspect.isfunction(obj) and is_library(obj.__module__)
        return [] if name in self.helpers or is_imported else None

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        if inspect.iscoroutinefunction(test := pyfuncitem.obj):
            import asyncio  # It is slow to import, and few tests need it.

            pyfuncitem.obj = lambda **fixtures: asyncio.run(test(**fixtures))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if not report.passed or hasattr(report, "wasxfail"):
            self.failure = self.failure or _reason(call.excinfo and call.excinfo.value)
        return report


class _Module(pytest.Module):
    """A module of tests that has been run already, and has no file."""

    loaded: types.ModuleType

    def _getobj(self) -> types.ModuleType:
        return self.loaded


@functools.cache
def prepare() -> tuple[pytest.Session, _Plugin]:
    """Start pytest. The parent does this before it forks, since it takes far longer than a test."""
    from _pytest.config import _prepareconfig  # `pytest.main` cannot stop before it collects.

    plugin = _Plugin()
    streams = sys.stdin, sys.stdout, sys.stderr
    config = _prepareconfig(_OPTIONS, [plugin])
    config.option.tbstyle = "no"
    config._do_configure()
    session = pytest.Session.from_config(config)
    config.hook.pytest_sessionstart(session=session)
    sys.stdin, sys.stdout, sys.stderr = streams
    return session, plugin


def serve(host: socket.socket, request: dict[str, Any]) -> NoReturn:
    """Answer `request`, which is to collect tests, and all that follow."""
    tester = _Tester(TestsSide(host), request["to_define"])
    reply: dict[str, Any]
    while True:
        try:
            if request["op"] == "collect":
                reply = {"tests": tester.collect(request)}
            else:
                reply = {"passed": tester.run(request["index"])}
        except BaseException as error:
            tester.plugin.failure = _reason(error)
            reply = {}
        if tester.scope.missing:
            tester.plugin.failure = f"The program does not define {tester.scope.missing[0]}."
            reply = {}
        reply |= {"failure": tester.plugin.failure, "used": tester.side.has_used_program}
        wire.send(host, reply)
        request = wire.receive(host)
        tester.plugin.failure = ""
        tester.scope.missing.clear()


class _Tester:
    def __init__(self, side: TestsSide, to_define: list[str]) -> None:
        self.side = side
        self.scope = Scope(side, to_define)
        self._to_define = to_define
        self._session, self.plugin = prepare()
        self._items: list[pytest.Item] = []
        self._module = types.ModuleType("tests")
        self._has_run_setup = False
        vars(self._module).update(__builtins__=self.scope, __file__=f"{Path.cwd()}{_FILE}")
        sys.modules.update(
            solution=solution_module(side, self.scope), tests=self._module, __main__=self._module
        )
        self.scope.update(rewriting.helpers(side))
        side.namespace = vars(self._module)
        _import_nothing_from(Path.cwd())
        _leave_running_to_pytest()
        capture: Any = self._session.config.pluginmanager.getplugin("capturemanager")
        capture.stop_global_capturing()
        capture.start_global_capturing()
        side.surroundings.plain_stdin = sys.stdin

    def collect(self, request: dict[str, Any]) -> int:
        """Run the top level of a piece of test code, and return how many tests it defines.

        The pieces of a task share their variables, but each has only its own tests.
        """
        names = vars(self._module)
        if not self._has_run_setup:
            self._has_run_setup = True
            self._run_setup(request["setup"])
        earlier = dict(names)
        names["__name__"] = "__main__" if request["as_main"] else "tests"
        self._execute(request["code"])
        self.plugin.helpers = {name for name in earlier if names.get(name) is earlier[name]}
        self.plugin.helpers.update(request["helpers"])
        module = _Module.from_parent(self._session, path=Path(_FILE))
        module.loaded = self._module
        items = list(_items(module))
        collected = {node.name.partition("[")[0] for item in items for node in item.listchain()}
        if lost := set(request["tests"]) - collected:
            raise LookupError(f"pytest did not collect {min(lost)}.")
        self._items = [item for item in items if not _is_switched_off(item, request["skipped"])]
        return len(self._items)

    def run(self, index: int) -> bool:
        item, following, *_ = *self._items[index : index + 2], None
        assert item is not None
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        return not self.plugin.failure

    def _run_setup(self, code: str) -> None:
        names = vars(self._module)
        with contextlib.suppress(SyntaxError):  # A stub may end in a function with no body.
            self._execute(code)
        for name in self._to_define:
            names.pop(name, None)
            self.side.records.pop(name, None)
        classes = filter(can_be_shared, names.values())
        self.side.records.update({kind.__name__: kind for kind in classes})

    def _execute(self, code: str) -> None:
        self.scope.note(code)
        self.side.expects_stop_iteration |= "StopIteration" in code
        self.side.surroundings.watch(code)
        linecache.cache[_FILE] = (len(code), None, code.splitlines(keepends=True), _FILE)
        try:
            exec(compile(rewriting.rewritten(code), _FILE, "exec"), vars(self._module))
        except SystemExit as stop:  # A script may end so. The program may not end it.
            if stop.code or self.side.is_from_program(stop):
                raise


def _items(node: Any) -> Generator[pytest.Item, None, None]:
    """Unlike pytest's own walk, this raises an error of collection, and so fails the whole piece."""
    if isinstance(node, pytest.Item):
        yield node
    else:
        for child in node.collect():
            yield from _items(child)


def _is_switched_off(item: pytest.Item, skipped: list[str]) -> bool:
    """Whether the author skips the test, or expects it to fail, on no condition."""
    marks = (mark for mark in item.iter_markers() if mark.name in ("skip", "xfail"))
    if any(mark.name == "skip" or not (mark.args or "condition" in mark.kwargs) for mark in marks):
        return True
    path = ".".join(node.name.partition("[")[0] for node in item.listchain()[2:])
    return any(f"{path}.".startswith(f"{name}.") for name in skipped)


def _import_nothing_from(folder: Path) -> None:
    """Tests often add their folder to `sys.path`, and the program can write to it."""

    def find_nothing(entry: str) -> FileFinder:
        if not Path(entry).resolve().is_relative_to(folder):
            raise ImportError  # The next hook takes over.
        return FileFinder(entry)  # It has no loaders.

    sys.path.remove("")
    sys.path_hooks.insert(0, find_nothing)


def _leave_running_to_pytest() -> None:
    """A file of tests often ends by starting a runner, which would run them twice or exit."""
    run_unittest: Any = unittest.main

    def main(*arguments: Any, exit: bool = True, **keywords: Any) -> Any:
        return None if exit else run_unittest(*arguments, exit=False, **keywords)

    vars(unittest)["main"] = main
    vars(pytest)["main"] = lambda *_, **__: 0


def _reason(error: BaseException | None) -> str:
    if error is None:
        return "A test did not pass."
    is_plain = not isinstance(error, Proxy) and all(type(each) is str for each in error.args)
    return f"{type(error).__name__}: {error if is_plain else ''}"[:200].strip(": ")
