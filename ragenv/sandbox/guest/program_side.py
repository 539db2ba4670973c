"""The program's side of a test: it does what the tests ask, and tells them what came of it.

Nothing here is trusted, since the program can change all of it.
"""

import builtins
import contextlib
import copy
import importlib
import logging
import os
import socket
import sys
import types
import warnings
from collections import UserList
from collections.abc import Mapping, Set
from typing import Any, NoReturn

from .codec import can_be_shared, is_library
from .peer import Peer


class ProgramSide(Peer):
    other = "tests"

    def __init__(self, host: socket.socket, module: types.ModuleType) -> None:
        super().__init__(host, first_number=0)
        self._module = module
        self._record_names: set[str] = set()
        self._stand_ins: dict[str, type] = {}
        self._replaced: dict[tuple[str, str], Any] = {}
        """What the attributes of modules were, before a test patched them."""
        self._events: list[tuple[Any, ...]] = []
        self.operations |= {
            "global": lambda name: getattr(module, name),
            "set global": lambda name, value: setattr(module, name, value),
            "delete global": lambda name: delattr(module, name),
            "plain": _plain_copy,
            "altered": _altered_copy,
            "inherited": lambda kind, instance, name: getattr(super(kind, instance), name),
            "subclass": _subclass,
        }

    def serve(self, envelope: dict[str, Any]) -> NoReturn:
        """Answer the request in `envelope`, and all that follow."""
        warnings.simplefilter("always")
        warnings.showwarning = lambda warning, *_: self._events.append(("warning", warning))
        _, request = self._read(envelope)
        while True:
            outcome = self._perform(request)
            request = None  # So that the arguments count as unused, unless the program kept them.
            with self._turn:  # One of the program's threads may be calling the tests.
                _, request = self._exchange(*outcome)

    def news(self) -> Any:
        for stream in (sys.stdout, sys.stderr):  # The host passes on what was printed.
            with contextlib.suppress(Exception):
                stream.flush()
        events, self._events = tuple(self._events), []
        return events

    def take_news(self, news: Any, message: dict[str, Any]) -> None:
        for subject, value in news:
            if subject == "records":
                self._record_names.update(value)
                for name in value:  # The program may count on the tests to define the class.
                    vars(builtins).setdefault(name, self.record_class(name))
            elif subject == "patches":
                self._patch(value)
            elif subject == "folder":
                os.chdir(value)
            elif subject == "variables":
                os.environ.clear()
                os.environ.update(value)
            elif subject == "seed":
                importlib.import_module(value[0]).seed(*value[1])
            elif subject == "logging" and value:
                self._pass_on_logs()

    def is_record(self, kind: type) -> bool:
        return kind.__name__ in self._record_names and can_be_shared(kind)

    def record_class(self, name: str) -> Any:
        self._record_names.add(name)
        own: Any = vars(self._module).get(name)
        if can_be_shared(own):
            return own
        if name not in self._stand_ins:

            def construct(kind: type, /, *arguments: Any, **keywords: Any) -> Any:
                return self.ask("call", kind, arguments, tuple(keywords.items()))

            self._stand_ins[name] = type(name, (), {"__new__": construct, "__module__": self.other})
        return self._stand_ins[name]

    def library_name(self, value: Any) -> tuple[str, str] | None:
        """The tests accept only exception classes from their own libraries."""
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        if is_error and is_library(value.__module__):
            return value.__module__, value.__qualname__
        return None

    def from_library(self, module: str, name: str) -> Any:
        found = importlib.import_module(module)
        return getattr(found, name) if name else found

    def _patch(self, patches: tuple[tuple[str, str, Any], ...]) -> None:
        """Replace what the tests have replaced in their own modules, and restore the rest."""
        while self._replaced:
            (module, name), original = self._replaced.popitem()
            setattr(sys.modules[module], name, original)
        for module, name, value in patches:
            target = importlib.import_module(module)
            self._replaced[module, name] = getattr(target, name, None)
            setattr(target, name, value)

    def _pass_on_logs(self) -> None:
        side = self

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                side._events.append(("log", record.name, record.levelno, record.getMessage()))

        logging.root.addHandler(Handler())
        logging.root.setLevel(logging.NOTSET)  # The tests' own levels decide.


def _plain_copy(value: Any) -> Any:
    """The built-in container that an object of the program's own container class equals."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return set(value)
    return list(value) if isinstance(value, list | UserList) else None


def _altered_copy(value: Any) -> Any:
    """A copy in which every attribute is different."""
    altered = copy.copy(value)
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    for name in (*getattr(value, "__dict__", ()), *slots):
        with contextlib.suppress(AttributeError, TypeError):
            old = getattr(value, name)
            object.__setattr__(altered, name, 2 * abs(old) + 1 if type(old) is int else object())
    return altered


def _subclass(name: str, bases: tuple[type, ...], body: tuple[tuple[str, Any], ...]) -> type:
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))
