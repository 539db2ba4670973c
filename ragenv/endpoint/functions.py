"""Runs an agent that is a Python function, never on the thread that samples.

A plain function gets a thread for each episode. Async functions share one event loop, so they can
share locks and connections. If one of them blocks that loop for good, each gets a loop of its own.
"""

import asyncio
import contextlib
import contextvars
import copy
import ctypes
import functools
import inspect
import logging
import os
import ssl
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import openai

from ragenv.endpoint.processes import forget, kill_tree, noting_processes, start_watcher
from ragenv.endpoint.proxies import exempt_loopback
from ragenv.errors import Outage, UsageError, first_in_group
from ragenv.user.code import UserCode, current_user_code, custom_argument
from ragenv.user.imports import as_object
from ragenv.user.tracebacks import with_frames, with_user_frames

logger = logging.getLogger(__name__)

_SECONDS_FOR_A_LOOP_TO_ANSWER = 2
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # A client's default takes 20 ms to load.

_with_own_loops: WeakKeyDictionary[UserCode, bool] = WeakKeyDictionary()


class Function:
    def __init__(self, given: str | Callable[..., Any]) -> None:
        # The Agents SDK would send each episode to OpenAI.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
        exempt_loopback()  # The agent's module may build a client when it is imported.
        start_watcher()
        function = as_object(given)
        try:
            custom = custom_argument(function)
            inspect.signature(function).bind("task", "client", **custom)
        except TypeError as error:
            name = getattr(given, "__name__", given)
            raise UsageError(f"The agent {name} must take a task and a client: {error}.") from None
        self._function = functools.partial(function, **custom)
        forms = (function, inspect.unwrap(function), type(function).__call__)
        self._is_async = any(map(inspect.iscoroutinefunction, forms))

    def start(self, task: Mapping[str, Any], url: str, key: str, max_connections: int) -> "_Run":
        exempt_loopback()  # The agent's own code may have set the variables anew.
        call = functools.partial(self._function, copy.deepcopy(dict(task)))
        connect = functools.partial(_client, self._is_async, url, key, max_connections)
        return _AsyncRun(call, connect) if self._is_async else _PlainRun(call, connect)


def _client(is_async: bool, url: str, key: str, max_connections: int) -> Any:
    limits = copy.copy(openai.DEFAULT_CONNECTION_LIMITS)
    limits.max_connections = max_connections
    http: dict[str, Any] = {"verify": _NO_TLS, "trust_env": False, "limits": limits}
    options: dict[str, Any] = {"base_url": f"{url}/v1", "api_key": key, "timeout": None}
    if is_async:
        return openai.AsyncOpenAI(http_client=openai.DefaultAsyncHttpxClient(**http), **options)
    return openai.OpenAI(http_client=openai.DefaultHttpxClient(**http), **options)


class _Run:
    def __init__(self) -> None:
        self._outcome: Future[Any] = Future()
        self._outcome.set_running_or_notify_cancel()
        self._processes: list[subprocess.Popen[Any]] = []
        self.result = asyncio.wrap_future(self._outcome)

    async def explain_hang(self, message: str) -> str | None:
        raise NotImplementedError

    def stop(self) -> None:
        self.result.cancel()
        for process in list(self._processes):
            if process.returncode is None:
                kill_tree(process.pid)
            forget(process.pid)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            with noting_processes(self._processes):
                yield
        except BaseException as raised:  # The agent may also call `sys.exit`.
            error = first_in_group(raised)
            cause = f"The agent raised {type(error).__name__}: {error}"
            if not self._outcome.done():
                self._outcome.set_result(Outage(with_user_frames(cause, error)))


class _PlainRun(_Run):
    def __init__(self, call: Callable[[Any], Any], connect: Callable[[], Any]) -> None:
        super().__init__()
        self._thread = _start_thread(contextvars.copy_context().run, self._play, call, connect)

    async def explain_hang(self, message: str) -> str:
        stack = _stack_of(self._thread)
        _interrupt(self._thread)
        return with_frames(message, stack)

    def _play(self, call: Callable[[Any], Any], connect: Callable[[], Any]) -> None:
        with self._reporting_failure():
            with connect() as client:
                result = call(client)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError("it returned a coroutine. Define the agent itself with async def.")
            self._outcome.set_result(result)


class _LoopThread:
    """An event loop that runs on a thread of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.is_stopped = False
        self.thread = _start_thread(self._run)

    async def is_blocked(self) -> bool:
        if self.is_stopped:
            return True
        answered = threading.Event()
        self.loop.call_soon_threadsafe(answered.set)
        return not await asyncio.to_thread(answered.wait, _SECONDS_FOR_A_LOOP_TO_ANSWER)

    def stop(self) -> None:
        if not self.is_stopped:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.is_stopped = True

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):  # It cancels the tasks that are left.
            while not self.is_stopped:
                with contextlib.suppress(SystemExit):  # The task that raised it reports it.
                    self.loop.run_forever()


@functools.cache
def _shared_loop() -> _LoopThread:
    return _LoopThread()


class _AsyncRun(_Run):
    def __init__(self, call: Callable[[Any], Any], connect: Callable[[], Any]) -> None:
        super().__init__()
        self._is_shared = current_user_code() not in _with_own_loops
        self._host = _shared_loop() if self._is_shared else _LoopThread()
        self._coroutine = self._play(call, connect)
        self._task = asyncio.run_coroutine_threadsafe(self._coroutine, self._host.loop)

    async def explain_hang(self, message: str) -> str | None:
        if not await self._host.is_blocked():
            awaiting = ((frame, frame.f_lineno) for frame in _awaiting_frames(self._coroutine))
            return with_frames(message, traceback.StackSummary.extract(awaiting))
        stack = _stack_of(self._host.thread)
        if not self._host.is_stopped:
            self._host.stop()
            _interrupt(self._host.thread)
            if self._is_shared:
                _shared_loop.cache_clear()
                _with_own_loops[current_user_code()] = True
                advice = (
                    "An async agent has blocked the event loop that all episodes share. They start "
                    "again, each with a loop of its own."
                )
                logger.warning("%s", with_frames(advice, stack))
        return None if self._is_shared else with_frames(message, stack)

    def stop(self) -> None:
        super().stop()
        if not self._is_shared:
            self._host.stop()
        elif not self._host.is_stopped:
            self._task.cancel()

    async def _play(self, call: Callable[[Any], Any], connect: Callable[[], Any]) -> None:
        with self._reporting_failure():
            try:
                async with connect() as client:
                    result = await call(client)
            except (asyncio.CancelledError, SystemExit):
                if self._host.is_stopped:  # That is no failure of this episode's.
                    return
                raise
            self._outcome.set_result(result)


def _start_thread(function: Callable[..., Any], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="ragenv-agent", daemon=True)
    thread.start()
    return thread


def _interrupt(thread: threading.Thread) -> None:
    """Raise `SystemExit` in the thread, as soon as it runs Python code. Nothing can kill one."""
    if thread.ident is not None and thread.is_alive():
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


def _stack_of(thread: threading.Thread) -> list[traceback.FrameSummary]:
    frame = sys._current_frames().get(thread.ident or 0)
    return traceback.extract_stack(frame) if frame else []


def _awaiting_frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
