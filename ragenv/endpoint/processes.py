"""Ends the processes that an agent has started."""

import contextlib
import functools
import subprocess
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import psutil

_started: ContextVar[list[subprocess.Popen[Any]] | None] = ContextVar("started", default=None)


def kill_tree(pid: int) -> None:
    """Kill a process that has not been waited for, and all its descendants."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def noting_processes(started: list[subprocess.Popen[Any]]) -> Iterator[None]:
    """Add to `started` each process that this task or thread starts, also through asyncio."""
    _watch_popen()
    token = _started.set(started)
    try:
        yield
    finally:
        _started.reset(token)


@functools.cache
def _watch_popen() -> None:
    """The system cannot tell which of a process's many episodes a child belongs to."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def noting(self: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (started := _started.get()) is not None:
            started.append(self)

    subprocess.Popen.__init__ = noting  # type: ignore[method-assign]
