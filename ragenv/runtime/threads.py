"""Joins blocking code and event loops, in both directions.

A thread can run only one event loop, and in a notebook the main thread already runs one. So ragenv
never calls `asyncio.run`. It calls `run_async`, which uses a second thread if it has to.
"""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BEFORE_ADVICE = 2


def start_thread(function: Callable[..., T], *args: Any) -> futures.Future[T]:
    """Call `function` in a new thread. Unlike an executor's, it cannot keep the process alive."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)

    context = contextvars.copy_context()  # It holds the user's settings and logged metrics.
    threading.Thread(target=context.run, args=[run], name="ragenv", daemon=True).start()
    return future


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Call `function` in a new thread, while the event loop goes on."""
    return await asyncio.wrap_future(start_thread(function, *args))


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, but it also works while an event loop is running, as in a notebook."""
    with contextlib.closing(EventLoop()) as loop:
        return loop.run(work)


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop that this thread is running, if there is one."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class EventLoop:
    """An event loop that runs only during `run`. Its tasks may last from one call to the next."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.was_abandoned = False
        """Whether Ctrl-C ended the wait for a task that is still running in a second thread."""

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`. If it fails or is interrupted, all other tasks are cancelled."""
        runner = self._runner
        return self._call(lambda: _run_or_cancel_all(runner, work))

    def close(self) -> None:
        self._call(self._runner.close)

    def _call(self, function: Callable[[], T]) -> T:
        if running_loop() is None:
            return function()
        loop = self._runner.get_loop()
        call = start_thread(function)
        try:
            return call.result()
        except KeyboardInterrupt:  # Only the main thread receives it.
            if not call.done():
                loop.call_soon_threadsafe(_cancel_unless_done, call, loop)
                self._wait_or_abandon(call)
            raise

    def _wait_or_abandon(self, call: futures.Future[Any]) -> None:
        try:
            if futures.wait([call], _SECONDS_BEFORE_ADVICE).not_done:
                logger.warning("Waiting for the work under way. Interrupt again to leave it.")
                futures.wait([call])
        except KeyboardInterrupt:
            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            self.was_abandoned = True
            raise


def _run_or_cancel_all(runner: asyncio.Runner, work: Coroutine[Any, Any, T]) -> T:
    try:
        return runner.run(work, context=contextvars.copy_context())
    except BaseException:
        loop = runner.get_loop()
        while tasks := _cancel_all(loop):
            with contextlib.suppress(asyncio.CancelledError):
                loop.run_until_complete(asyncio.wait(tasks))
        raise


def _cancel_unless_done(call: futures.Future[Any], loop: asyncio.AbstractEventLoop) -> None:
    if not call.done():  # Otherwise the tasks are those of a later call.
        _cancel_all(loop)


def _cancel_all(loop: asyncio.AbstractEventLoop) -> set[asyncio.Task[Any]]:
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    return tasks
