"""The confined interpreter: runs programs and tests at the host's request."""

import atexit
import builtins
import contextlib
import errno
import io
import linecache
import os
import random
import socket
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import Any, NoReturn

from . import program_side, wire

_PROGRAM = "<program"
_FILE = "program.py"
_FORBIDDEN = (
    "The sandbox does not allow this. A program can use threads, and what is in its own folder. "
    "It cannot use other files, links, processes or the network.\n"
)


def serve(host: socket.socket) -> NoReturn:
    module = types.ModuleType("__main__")
    sys.modules.update(__main__=module, program=module, solution=module)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    module.__file__ = _FILE
    sys.argv = [_FILE]
    sys.path.insert(0, "")
    stdin = os.dup(0)  # The program may close descriptor 0.
    atexit._clear()
    random.seed(0)
    runs = 0
    while True:
        try:
            request = wire.receive(host)
        except (EOFError, OSError):
            os._exit(1)
        if request["op"] == "run":
            runs += 1
            module.__name__ = "__main__" if request["main"] else "solution"
            name = f"{_PROGRAM}>" if runs == 1 else f"{_PROGRAM} {runs}>"
            wire.send(host, {"failed": not _run(request, name, vars(module), stdin)})
        elif request["op"] == "collect":
            from . import pytest_runner  # Only a sandbox for tests can import pytest.

            pytest_runner.serve(host, request)
        else:
            program_side.ProgramSide(host, module).serve(request)


def _run(request: dict[str, Any], name: str, namespace: dict[str, Any], stdin: int) -> bool:
    code = request["code"]
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    try:
        _open_streams(stdin)
        if "__file__" in code:  # Other programs find their folder empty.
            Path(_FILE).write_text(code, encoding="utf-8", errors="replace")
        exec(request["prelude"], namespace)
        exec(compile(code, name, "exec"), namespace)
        return True
    except SystemExit as stop:
        return _report_exit(stop.code)
    except BaseException as error:
        with contextlib.suppress(Exception):
            os.write(2, _explain(error).encode(errors="replace"))
        return False
    finally:
        _await_threads(request["last"])
        if request["last"]:
            atexit._run_exitfuncs()
            for value in list(namespace.values()):
                if isinstance(value, io.IOBase):
                    with contextlib.suppress(Exception):
                        value.flush()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]


def _report_exit(code: object) -> bool:
    """Say what `sys.exit(code)` would leave behind in a shell, and return whether that is success."""
    if code is None or (isinstance(code, int) and code % 256 == 0):
        return True
    said = f"The program ended with status {code % 256}." if isinstance(code, int) else code
    with contextlib.suppress(Exception):
        os.write(2, f"{said}\n".encode(errors="replace"))
    return False


def _await_threads(last: bool) -> None:
    """However a program ends, Python waits for its threads."""
    if last:
        # This is what Python calls on its way out. It lets thread pools finish their work too.
        vars(threading)["_shutdown"]()
        return
    while waiting := list(filter(_is_awaited, threading.enumerate())):
        waiting[0].join()


def _is_awaited(thread: threading.Thread) -> bool:
    pooled = thread.name.startswith("ThreadPoolExecutor")  # It would wait for more work.
    return not (thread is threading.current_thread() or thread.daemon or pooled)


def _open_streams(stdin: int) -> None:
    """Real descriptors, since programs also read `open(0)` and `sys.stdin.buffer`."""
    os.dup2(stdin, 0)
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "closefd": False}
    sys.stdin = open(0, **text)  # noqa: SIM115
    # By line, so that what was printed before a timeout is seen.
    sys.stdout = open(1, "w", buffering=1, **text)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, **text)  # noqa: SIM115
    # Programs wrap these buffers anew, and count on the first wrappers staying alive.
    vars(sys).update(__stdin__=sys.stdin, __stdout__=sys.stdout, __stderr__=sys.stderr)


def _explain(error: BaseException) -> str:
    """A traceback of the program's own lines, which names none of the host's paths."""
    frames = traceback.extract_tb(error.__traceback__)
    stack = traceback.StackSummary.from_list([f for f in frames if f.filename.startswith(_PROGRAM)])
    lines = [line for frame in stack.format() for line in frame.splitlines(keepends=True)]
    lines = [line for line in lines if line.strip(" ^~\n")]
    if lines:
        lines.insert(0, "Traceback (most recent call last):\n")
    lines += traceback.format_exception_only(error)
    forbidden = (errno.EPERM, errno.EACCES, errno.EROFS, socket.EAI_AGAIN, socket.EAI_NONAME)
    causes = (error, error.__cause__, error.__context__)
    if any(isinstance(cause, OSError) and cause.errno in forbidden for cause in causes):
        lines.append(_FORBIDDEN)
    return "".join(lines)
