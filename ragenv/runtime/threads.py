"""Joins blocking code and event loops, in both directions.

A thread can run only one event loop, and in a notebook the main thread already runs one. So ragenv
never calls `asyncio.run`. It calls `run_async`, which uses a second thread if it has to.
"""

import asyncio
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")

_Job = tuple[futures.Future[Any], Callable[[], Any]]
_Jobs = queue.SimpleQueue[_Job | None]
"""The calls that a loop in a second thread hands back. None only wakes the thread that waits."""

_jobs_of_caller = contextvars.ContextVar[_Jobs | None]("jobs_of_caller", default=None)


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


def in_callers_thread(function: Callable[..., T], *args: Any) -> T:
    """Call `function` in the thread that waits for the event loop, which is usually this one.

    The user's code may need that thread, as signals and SQLite's connections do.
    """
    if (jobs := _jobs_of_caller.get()) is None:
        return function(*args)
    future: futures.Future[T] = futures.Future()
    context = contextvars.copy_context()
    context.run(_jobs_of_caller.set, None)  # `function` may make such a call too.
    jobs.put((future, functools.partial(context.run, function, *args)))
    return future.result()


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
        self._jobs = _Jobs()
        self.was_abandoned = False
        """Whether a second Ctrl-C ended the wait for a task that still runs in a second thread."""

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`. If it fails or is interrupted, all other tasks are cancelled."""
        runner = self._runner
        return self._call(lambda: _run_or_cancel_all(runner, work))

    def close(self) -> None:
        self._call(self._runner.close)

    def _call(self, function: Callable[[], T]) -> T:
        if running_loop() is None:
            return function()
        loop, jobs = self._runner.get_loop(), self._jobs
        context = contextvars.copy_context()
        context.run(_jobs_of_caller.set, jobs)
        call = context.run(start_thread, function)
        call.add_done_callback(lambda _: jobs.put(None))
        job = None
        try:
            while not call.done():
                if job := jobs.get():
                    _do(*job)
        except KeyboardInterrupt:  # Only the main thread receives it.
            loop.call_soon_threadsafe(_cancel_unless_done, call, loop)
            self._cancel_jobs(job, call)
            raise
        return call.result()

    def _cancel_jobs(self, job: _Job | None, call: futures.Future[Any]) -> None:
        """Cancel the `job` that was interrupted, and all further ones, until `call` has ended."""
        try:
            while not call.done():
                if job and not job[0].done():
                    job[0].set_exception(asyncio.CancelledError())
                job = self._jobs.get()
        except KeyboardInterrupt:
            self._runner, self._jobs = asyncio.Runner(loop_factory=asyncio.new_event_loop), _Jobs()
            self.was_abandoned = True
            raise


def _do(future: futures.Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        future.set_exception(error)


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
