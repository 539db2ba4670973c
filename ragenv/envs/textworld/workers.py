"""The processes that run games. One that crashes or hangs fails one request, and is replaced."""

import atexit
import functools
import importlib.metadata
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from ragenv.console.progress import progress
from ragenv.errors import Outage, UsageError, missing_extra
from ragenv.runtime.variables import AGENT_MARK

CUSTOM_TASK = re.compile(r"w([1-9]\d?)-o([1-9]\d?)-q([1-9]\d?)")

_COMMAND = (sys.executable, "-m", "ragenv.envs.textworld.engine")
_VARIABLES = {AGENT_MARK: "", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
_MAX_WORKERS = 16
_START_SECONDS = 60
_BUILD_SECONDS = 600


class GameState(NamedTuple):
    goal: str
    """Empty after the first move."""
    room: str
    feedback: str
    inventory: str
    surroundings: str
    score: int
    max_score: int
    won: bool
    lost: bool
    commands: tuple[str, ...]


class Worker:
    def __init__(self, command: Sequence[str] = _COMMAND) -> None:
        self._command = command
        self._lock, self._closing = threading.Lock(), threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        # The members of a group mostly make the same moves.
        self._cached_call = functools.lru_cache(maxsize=4096)(self._call)

    def play(self, path: Path, history: tuple[str, ...], listing: str, seconds: float) -> GameState:
        state: GameState = self.ask("play", (path, history, listing), seconds)
        return state

    def ask(self, name: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        """The result of a pure function: one of the engine's, or another as `module:name`."""
        with self._lock:
            return self._cached_call(name, arguments, seconds)

    def make(self, operation: str, task: str, instance: int, path: Path) -> None:
        """Call `engine.describe` or `engine.build`, whichever `operation` names."""
        with self._lock:
            self._call(operation, (task, instance, path), _BUILD_SECONDS)

    def close(self) -> None:
        with self._closing:  # At exit, a thread that is still in a call may close it too.
            if self.process is not None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.process.pid, signal.SIGKILL)  # The compiler too.
                self.process.wait()
                self.process = None
                self._connection.close()
                self._scratch.cleanup()

    def _call(self, name: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        try:
            if self.process is None or self.process.poll() is not None:
                self._start()
            self._connection.send((name, arguments, seconds))
            worked, result = self._receive(seconds)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise Outage(f"TextWorld gave no answer within {seconds:g} s.") from None
            if isinstance(error, EOFError | OSError):
                raise Outage("The TextWorld worker died.") from error
            raise
        if isinstance(result, UsageError):
            raise result
        if not worked:
            raise Outage(f"TextWorld failed: {result}")
        return result

    def _start(self) -> None:
        self.close()
        self._scratch = tempfile.TemporaryDirectory(prefix="ragenv-textworld-")
        self._connection, worker_end = multiprocessing.Pipe()
        packages = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
        variables = _VARIABLES | {"TMPDIR": self._scratch.name, "PYTHONPATH": packages}
        with worker_end:
            self.process = subprocess.Popen(
                [*self._command, str(worker_end.fileno()), self._scratch.name],
                pass_fds=[worker_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd=self._scratch.name,
                env=os.environ | variables,
                start_new_session=True,
            )
        self._receive(_START_SECONDS)

    def _receive(self, seconds: float) -> Any:
        if not self._connection.poll(seconds):
            raise TimeoutError
        return self._connection.recv()


_pools: dict[int, list[Worker]] = {}


def workers() -> list[Worker]:
    """This process's workers, one per core. Each starts when it is first needed."""
    pid = os.getpid()
    if pid not in _pools:
        _pools.setdefault(pid, [Worker() for _ in range(min(os.cpu_count() or 1, _MAX_WORKERS))])
    return _pools[pid]


def worker_for(path: Path) -> Worker:
    """The worker for a game. It is always the same one, so that the game is already open there."""
    return workers()[zlib.crc32(os.fsencode(path)) % len(workers())]


def for_each_game(label: str, work: Callable[[int], object], seeds: Sequence[int]) -> None:
    """Call `work` with each seed, on enough threads to keep all the workers busy."""
    at_once = 4 * len(workers())
    # Unlike an executor's threads, these are not waited for after an error or a signal.
    with (
        ThreadPool(at_once) as threads,
        progress(label, len(seeds), "games", at_once=at_once) as shown,
    ):
        for _ in threads.imap_unordered(work, seeds):
            shown.advance()


def check_textworld(extra: str) -> None:
    """Refuse to go on without a recent textworld package, which the pip extra `extra` installs."""
    try:
        version = importlib.metadata.version("textworld")
    except importlib.metadata.PackageNotFoundError:
        raise missing_extra("textworld", extra) from None
    if tuple(map(int, version.split(".")[:2])) < (1, 8):
        raise UsageError(f"textworld {version} scores some wins wrongly. Install 1.8 or later.")


@atexit.register
def _close_all() -> None:
    for worker in _pools.pop(os.getpid(), ()):
        worker.close()
