"""Joins blocking code and event loops, in both directions."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Call `function` in a new thread. Unlike an executor's, it cannot keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)

    context = contextvars.copy_context()  # It holds the user's settings and logged metrics.
    threading.Thread(target=context.run, args=[run], name="ragenv-env", daemon=True).start()
    return await asyncio.wrap_future(future)


@contextlib.contextmanager
def outside_event_loop() -> Iterator[None]:
    """Let the block run event loops of its own, even if one is running, as in a notebook.

    The running loop waits for the block in any case, so it is set aside until the block ends. A
    second thread would not do: only the main thread receives Ctrl-C.
    """
    outer_loop = asyncio._get_running_loop()
    if outer_loop is None:
        yield
        return
    outer_task = asyncio.current_task()
    if outer_task is not None:
        asyncio._leave_task(outer_loop, outer_task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio.set_event_loop(outer_loop)
        asyncio._set_running_loop(outer_loop)
        if outer_task is not None:
            asyncio._enter_task(outer_loop, outer_task)
