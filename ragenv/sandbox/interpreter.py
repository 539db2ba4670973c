"""One confined interpreter, watched from the host.

Nothing that the interpreter sends is trusted: it can run the model's code at any moment. It runs
only while the host is watching it, and is stopped in between.
"""

import contextlib
import functools
import importlib.util
import os
import select
import selectors
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ragenv.errors import Outage, UsageError
from ragenv.sandbox.caps import broken_cap
from ragenv.sandbox.guest import wire
from ragenv.sandbox.launcher import Launcher, choose_isolation, shared_launcher
from ragenv.sandbox.settings import SandboxSettings

SLOTS = 2 * (os.cpu_count() or 1)

_MIB = 1 << 20
_FLOOD_BYTES = 4 * _MIB
_POLL_SECONDS = 0.02
_START_SECONDS = 60.0

# Time limits start once a slot is free, so waiting for other programs never counts against them.
_slots = threading.BoundedSemaphore(SLOTS)
_spares: dict[object, list["Interpreter"]] = {}


class Stopped(Exception):
    """The program broke a limit or ended its interpreter. This is its own doing, not an outage."""

    def __init__(self, reason: str, *, timed_out: bool = False, clean: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out
        self.clean = clean


@dataclass(frozen=True)
class RunResult:
    stdout: str
    stderr: str
    cut: bool
    """There was more output than was kept."""
    failed: bool
    """It raised, exited with a status other than 0, or was stopped."""
    stopped: Stopped | None


class Sandbox:
    """Opens interpreters. `warm_up` is trusted code that runs once, before any is forked.

    `also_readable` names the packages that it needs, besides those of the settings.
    """

    def __init__(
        self, settings: SandboxSettings, warm_up: str = "", also_readable: tuple[str, ...] = ()
    ) -> None:
        self._packages = (*settings.packages, *also_readable)
        self.settings = settings
        self.isolation = choose_isolation(settings.isolation)
        self._warm_up = warm_up
        if "packages" in settings.model_fields_set:
            for name in settings.packages:
                if importlib.util.find_spec(name) is None:
                    raise UsageError(f"sandbox.packages names {name}, which is not installed.")
        if settings.prelude:
            _check_prelude(settings)

    @property
    def launcher(self) -> Launcher:
        return shared_launcher(self.isolation, self._packages, self._warm_up)

    def open(self) -> "Interpreter":
        """A started interpreter."""
        return self.open_together(1)[0]

    def open_together(self, count: int) -> list["Interpreter"]:
        """Started interpreters that share one folder, which is removed when the first of them ends.

        Spares are forked too, and confine themselves while these are in use.
        """
        launcher = self.launcher
        key = (os.getpid(), self.settings, self._warm_up, count)
        interpreters = _spares.pop(key, [])
        if not all(interpreter.is_ready_under(launcher) for interpreter in interpreters):
            _close_all(interpreters)
            interpreters = []
        interpreters = interpreters or self._fork(launcher, count)
        try:
            if key not in _spares:
                with contextlib.suppress(Outage):  # If it lasts, the next call reports it.
                    spares = self._fork(launcher, count)
                    if _spares.setdefault(key, spares) is not spares:  # Another thread was quicker.
                        _close_all(spares)
            for interpreter in interpreters:
                interpreter.await_start()
        except BaseException:
            _close_all(interpreters)
            raise
        return interpreters

    def _fork(self, launcher: Launcher, count: int) -> list["Interpreter"]:
        interpreters = [Interpreter(launcher, self.settings)]
        try:
            while len(interpreters) < count:
                interpreters.append(Interpreter(launcher, self.settings, interpreters[0].folder))
        except BaseException:
            _close_all(interpreters)
            raise
        return interpreters


def _close_all(interpreters: list["Interpreter"]) -> None:
    for interpreter in interpreters:
        interpreter.close()


def _anonymous_file() -> BinaryIO:
    """The host writes the standard input, so that its size is not held against the program."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("stdin"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


@functools.cache
def _check_prelude(settings: SandboxSettings) -> None:
    with Sandbox(settings.updated({"prelude": ""})).open() as interpreter:
        run = interpreter.run(settings.prelude)
        if run.failed:
            raise UsageError(f"sandbox.prelude fails: {run.stopped or run.stderr.strip()}")


class Interpreter(contextlib.AbstractContextManager["Interpreter"]):
    def __init__(
        self, launcher: Launcher, settings: SandboxSettings, folder: Path | None = None
    ) -> None:
        self._launcher = launcher
        self._settings = settings
        self._prelude = settings.prelude
        self._control, guest_control = socket.socketpair()
        stdout, guest_stdout = os.pipe()
        stderr, guest_stderr = os.pipe()
        self._output = {stdout: bytearray(), stderr: bytearray()}
        self._stdin = _anonymous_file()
        self._keep = self._printed = self._stdin_size = 0
        self._pid: int | None = None
        self.alive = True
        self._unchecked = 0.0
        """Seconds spent running since the caps were last checked."""
        self.busy = 0.0
        """Seconds spent running, without those spent waiting for a slot."""
        try:
            limits = {"memory": settings.memory_mib * _MIB, "file": settings.disk_mib * _MIB}
            if sys.platform == "linux":
                self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            descriptors = [self._stdin.fileno(), guest_stdout, guest_stderr, guest_control.fileno()]
            self._pid, self.folder = launcher.start(limits, descriptors, folder)
            for pipe in self._output:
                os.set_blocking(pipe, False)
        except BaseException:
            self.close()
            raise
        finally:
            guest_control.close()
            os.close(guest_stdout)
            os.close(guest_stderr)

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        code: str,
        stdin: str = "",
        *,
        seconds: float | None = None,
        keep: int | None = None,
        as_main: bool = True,
        last: bool = False,
    ) -> RunResult:
        """Run `code` on top of what earlier runs left, keeping `keep` bytes of each stream.

        If it is the `last` run, it is wound up as an interpreter would on exit.
        """
        self._stdin.seek(0)
        self._stdin.truncate()
        self._stdin_size = self._stdin.write(stdin.encode(errors="replace"))
        self._stdin.seek(0)
        request = {"op": "run", "code": code, "main": as_main, "last": last}
        request["prelude"] = self._prelude
        self._prelude = ""  # Only the first run needs it.
        try:
            reply = self.exchange(request, seconds, keep or self._settings.output_bytes)
            stopped = None
            failed = reply.get("failed") is not False
        except Stopped as stop:
            stopped = None if stop.clean else stop
            failed = not stop.clean
        stdout, stderr = self.output()
        cut = self._printed > sum(map(len, self._output.values()))
        return RunResult(stdout, stderr, cut, failed, stopped)

    def output(self) -> list[str]:
        """What was kept of the standard output and error of the last exchange."""
        return [data.decode(errors="replace") for data in self._output.values()]

    def exchange(
        self, request: dict[str, Any], seconds: float | None = None, keep: int = 0
    ) -> dict[str, Any]:
        """Send one request and watch the program until it answers; `Stopped` ends the interpreter."""
        self._keep = keep
        self._printed = 0
        for data in self._output.values():
            data.clear()
        with _slots:
            try:
                start = time.monotonic()
                self._signal(signal.SIGCONT)
                reply = self._watch(wire.frame(request), seconds or self._settings.seconds)
                self._signal(signal.SIGSTOP)
                seconds = time.monotonic() - start
                self.busy += seconds
                self._unchecked += seconds
                self._drain()
                # A check takes longer than most of the calls that a test makes.
                if request.get("op") == "run" or self._unchecked >= _POLL_SECONDS:
                    self._check_caps()
                return reply
            except EOFError:
                self._drain()
                code = self._end(grace=True)
                if self._in_bubblewrap and code > 128:
                    code = 128 - code  # bubblewrap reports a signal as a shell does.
                how = f"on signal {-code}" if code < 0 else f"with status {code}"
                raise Stopped(f"The program ended {how}.", clean=code == 0) from None
            except Stopped:
                self._end()
                raise
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with contextlib.suppress(Outage):  # Children die with their parent.
            self._end()

    def _end(self, *, grace: bool = False) -> int:
        pid = self._pid
        self._pid = None
        try:
            return 0 if pid is None else self._launcher.end(pid, grace=grace)
        finally:
            if self.alive:
                self.alive = False
                self._control.close()
                self._stdin.close()
                for pipe in self._output:
                    os.close(pipe)

    def is_ready_under(self, launcher: Launcher) -> bool:
        """Whether an unused interpreter is this launcher's, and nothing has killed it."""
        hung_up = select.poll()
        hung_up.register(self._control, select.POLLHUP)
        return launcher is self._launcher and not hung_up.poll(0)

    def await_start(self) -> None:
        assert self._pid is not None
        self._control.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError):
            ready, credentials, *_ = self._control.recvmsg(1, socket.CMSG_SPACE(12))
            if ready:
                self._control.setblocking(False)
                # The interpreter's process id is not the child's own if that is bubblewrap.
                pid = struct.unpack("3i", credentials[0][2])[0] if credentials else self._pid
                self._in_bubblewrap = pid != self._pid
                self._proc = Path(f"/proc/{pid}")
                return
        self._keep = 2000
        self._drain()
        cause = b"".join(self._output.values()).decode(errors="replace").strip()
        raise Outage(f"The sandbox could not start: {cause or 'it gave no sign of life'}")

    def _watch(self, request: bytes, seconds: float) -> dict[str, Any]:
        """Send `request`, and collect output and enforce the limits until the reply is whole."""
        unsent = memoryview(request)
        received = bytearray()
        deadline = time.monotonic() + seconds
        next_check = time.monotonic() + _POLL_SECONDS
        with selectors.PollSelector() as selector:
            selector.register(self._control, selectors.EVENT_READ | selectors.EVENT_WRITE)
            for pipe in self._output:
                selector.register(pipe, selectors.EVENT_READ)
            while (now := time.monotonic()) < deadline:
                if now >= next_check:
                    self._check_caps()
                    next_check = now + _POLL_SECONDS
                for key, events in selector.select(min(_POLL_SECONDS, deadline - now)):
                    if key.fd in self._output:
                        if not self._read(key.fd):
                            selector.unregister(key.fd)
                    elif events & selectors.EVENT_READ:
                        reply = self._receive(received)
                        if reply is not None:
                            return reply
                    else:
                        unsent = unsent[self._send(unsent) :]
                        if not unsent:
                            selector.modify(self._control, selectors.EVENT_READ)
                if self._printed > self._keep + _FLOOD_BYTES:
                    raise Stopped("The program was stopped for printing too much.")
        raise Stopped(f"The program was stopped after {seconds:g} s.", timed_out=True)

    def _send(self, data: memoryview) -> int:
        try:
            return self._control.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            raise EOFError from None

    def _receive(self, received: bytearray) -> dict[str, Any] | None:
        try:
            chunk = self._control.recv(_MIB)
        except BlockingIOError:
            return None
        except OSError:
            raise EOFError from None
        if not chunk:
            raise EOFError
        received += chunk
        try:
            return wire.unframe(received)
        except ValueError as error:
            raise Stopped(f"The program was stopped: {error}.") from None

    def _read(self, pipe: int) -> bool:
        """Read a chunk of output, and return whether there was any."""
        try:
            chunk = os.read(pipe, 1 << 16)
        except BlockingIOError:
            return False
        self._printed += len(chunk)
        self._output[pipe] += chunk[: self._keep - len(self._output[pipe])]
        return bool(chunk)

    def _drain(self) -> None:
        for pipe in self._output:
            for _ in range(32):  # More than a pipe holds.
                if not self._read(pipe):
                    break

    def _check_caps(self) -> None:
        self._unchecked = 0.0
        stdin = os.fstat(self._stdin.fileno())
        added = max(stdin.st_size - self._stdin_size, 0)  # Only what the program added counts.
        cap = self._settings.disk_mib
        if broken := broken_cap(self.folder, self._proc, cap, {stdin.st_ino: added}):
            raise Stopped(f"The program was stopped for {broken}.")

    def _signal(self, number: int) -> None:
        if not self._launcher.alive:
            raise Outage("The sandbox's parent process is gone.")
        if self._pid is not None:  # Its id cannot be reused until the launcher reaps it.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, number)
