"""Runs a blocking call beside the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Unlike an executor's thread, this one does not keep the process alive if it hangs."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)

    threading.Thread(target=run, name="ragenv-env", daemon=True).start()
    return await asyncio.wrap_future(future)
