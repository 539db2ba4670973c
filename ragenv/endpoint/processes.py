"""Ends the processes that an agent has started, also if ragenv itself is killed.

A process that gets SIGKILL cannot clean up, so this file also runs as a small program, the watcher.
It is told of each process through a pipe. When the pipe closes, it kills those that are left.
"""

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import psutil

_SECONDS_FOR_WATCHER_TO_END = 5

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
            watch(self.pid)

    subprocess.Popen.__init__ = noting  # type: ignore[method-assign]


@functools.cache
def start_watcher() -> subprocess.Popen[bytes]:
    """It has a session of its own, so that it outlives a signal to ragenv's whole process group."""
    watcher = subprocess.Popen(
        [sys.executable, "-P", __file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(_end_watcher, watcher)
    return watcher


def watch(pid: int) -> None:
    """Have this process, its descendants and the group that it leads end when ragenv does."""
    _tell_watcher(f"watch {pid}\n")


def forget(pid: int) -> None:
    """Undo `watch` for a process that has ended, as another may get its id."""
    _tell_watcher(f"forget {pid}\n")


def _tell_watcher(line: str) -> None:
    pipe = start_watcher().stdin
    assert pipe is not None
    with contextlib.suppress(BrokenPipeError, ValueError):  # The watcher has ended.
        pipe.write(line.encode())


def _end_watcher(watcher: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        watcher.communicate(timeout=_SECONDS_FOR_WATCHER_TO_END)


def _run_watcher(lines: Iterable[str]) -> None:
    watched: dict[int, psutil.Process | None] = {}
    for line in lines:
        order, number = line.split()
        pid = int(number)
        if order == "forget":
            watched.pop(pid, None)
            continue
        try:
            watched[pid] = psutil.Process(pid)
        except psutil.Error:  # It has ended, but its group may not have.
            watched[pid] = None
    for pid, process in watched.items():
        if process and process.is_running():
            kill_tree(pid)
        elif psutil.pid_exists(pid):  # Another process has its id by now.
            continue
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    _run_watcher(sys.stdin)
