"""Ends the processes that agents have started, even if ragenv itself gets SIGKILL.

Each of them inherits a variable that marks it. A process that gets SIGKILL cannot clean up, so this
file also runs as a small program, the watcher. When the pipe from ragenv closes, it kills every
process that has the mark.
"""

import contextlib
import functools
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Collection

import psutil

AGENT_MARK = "RAGENV_AGENT_MARK"
"""As in `runtime/variables.py`. The watcher imports nothing of ragenv, so that it stays small."""

_watchers: list[subprocess.Popen[bytes]] = []  # Dropping one would close its pipe.


@functools.cache
def watched_mark() -> str:
    """The start of `AGENT_MARK` for this process's agents. The first call starts the watcher."""
    mark = secrets.token_hex(8)
    watcher = subprocess.Popen(
        [sys.executable, "-P", __file__, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={**os.environ, AGENT_MARK: ""},
        start_new_session=True,  # It must outlive a signal to ragenv's whole process group.
    )
    _watchers.append(watcher)
    return mark


def kill_tree(pid: int) -> None:
    """Kill a process that has not been waited for, its descendants, and any group that it leads."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
    kill_group(pid)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_marked(has_ended: Callable[[str], bool]) -> None:
    """Kill each process whose mark belongs to an agent that has ended."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and has_ended(process.environ().get(AGENT_MARK, "")):
                kill_tree(process.pid)


def kill_unmarked_children(spared: Collection[psutil.Process]) -> None:
    """Kill the children that were given variables of their own, and so have no mark at all."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child not in spared and AGENT_MARK not in child.environ():
                kill_tree(child.pid)


def _watch(mark: str) -> None:
    sys.stdin.read()
    kill_marked(lambda found: found.startswith(mark))


if __name__ == "__main__":
    _watch(sys.argv[1])
