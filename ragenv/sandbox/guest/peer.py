"""What the program's side and the tests' side have in common: each can ask the other to do something.

They take turns. While one waits for an answer, it serves what the other asks in the meantime, so a
test can pass a function for the program to call. The host carries the messages.
"""

import copy
import inspect
import operator
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from . import wire
from .codec import Codec


class Peer(Codec):
    other: str
    """The name of the other side's module."""

    def __init__(self, host: socket.socket, first_number: int) -> None:
        super().__init__(first_number)
        self._host = host
        self._turn = threading.RLock()
        self._loop: Any = None
        self.operations: dict[str, Callable[..., Any]] = {
            "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
            "special": _call_special,
            "getattr": getattr,
            "setattr": setattr,
            "delattr": delattr,
            "getitem": operator.getitem,
            "list": list,
            "copy": copy.copy,
            "deepcopy": copy.deepcopy,
            "await": self._await,
        }

    def news(self) -> Any:
        """What the other side should know of this side's surroundings. It goes with each message."""
        raise NotImplementedError

    def take_news(self, news: Any, message: dict[str, Any]) -> None:
        raise NotImplementedError

    def ask(self, operation: str, *operands: Any) -> Any:
        """Have the other side do one of its `operations`, and return or raise what comes of it."""
        with self._turn:
            kind, content = self._exchange("ask", (operation, *operands))
            while kind == "ask":
                kind, content = self._exchange(*self._perform(content))
        if kind == "raise":
            raise content
        return content

    def do(self, operation: str, target: Any, *operands: Any) -> Any:
        """Do what the other side asks."""
        return self.operations[operation](target, *operands)

    def operate(
        self, proxy: Any, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """Call a special method of a proxy's object."""
        return self.ask("special", proxy, method, arguments, tuple(keywords.items()))

    def subclass(self, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        raise TypeError(f"{name} cannot derive from a class of {self.other}.")

    def _perform(self, request: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            return "return", self.do(*request)
        except BaseException as error:
            return "raise", error

    def _exchange(self, kind: str, content: Any) -> tuple[str, Any]:
        wire.send(self._host, {"message": self.pack((kind, content, self.news()))})
        return self._read(wire.receive(self._host))

    def _read(self, envelope: dict[str, Any]) -> tuple[str, Any]:
        kind, content, news = self.unpack(envelope["message"])
        self.take_news(news, envelope)
        return kind, content

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        import asyncio  # It is slow to import, and few tests need it.
        from concurrent.futures import ThreadPoolExecutor

        async def wait() -> Any:
            return await awaitable

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._loop = self._loop or asyncio.new_event_loop()
        else:  # This thread's loop is waiting for the other side, and cannot run anything.
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(asyncio.run, wait()).result()
        return self._loop.run_until_complete(wait())


def _call_special(target: Any, method: str, arguments: Any, keywords: Any) -> Any:
    """As Python does, this looks for the method in the class, and not in the object."""
    found = inspect.getattr_static(type(target), method)
    bound = found.__get__(target, type(target)) if hasattr(type(found), "__get__") else found
    return bound(*arguments, **dict(keywords))
