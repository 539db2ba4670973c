"""The confined interpreter: runs programs and tests at the host's request."""

import atexit
import builtins
import contextlib
import io
import linecache
import os
import random
import socket
import sys
import tempfile
import threading
import traceback
import types
from typing import Any, NoReturn

from . import mirror, wire

_PROGRAM = "<program"


def serve(host: socket.socket) -> NoReturn:
    module = sys.modules["__main__"] = sys.modules["program"] = types.ModuleType("__main__")
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    sys.argv = [""]
    atexit._clear()
    random.seed(0)
    objects = mirror.Objects(vars(module))
    tester = mirror.Tester(lambda request: _ask(host, request))
    runs = 0
    while True:
        try:
            request = wire.receive(host)
        except (EOFError, OSError):
            os._exit(1)
        if request["op"] == "run":
            runs += 1
            module.__name__ = "__main__" if request["main"] else "program"
            name = f"{_PROGRAM}>" if runs == 1 else f"{_PROGRAM} {runs}>"
            reply: dict[str, Any] = {"failed": not _run(request, name, vars(module))}
        elif request["op"] == "test":
            reply = {"passed": tester.passes(request)}
        else:
            reply = objects.answer(request)
        wire.send(host, reply)


def _ask(host: socket.socket, request: dict[str, Any]) -> Any:
    wire.send(host, {"ask": request})
    return wire.receive(host)


def _run(request: dict[str, Any], name: str, namespace: dict[str, Any]) -> bool:
    code = request["code"]
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    try:
        _open_streams(request["stdin"])
        exec(request["prelude"], namespace)
        exec(compile(code, name, "exec"), namespace)
        for thread in threading.enumerate():
            pooled = thread.name.startswith("ThreadPoolExecutor")  # It would wait for more work.
            if not (thread is threading.current_thread() or thread.daemon or pooled):
                thread.join()
        return True
    except SystemExit as stop:
        if isinstance(stop.code, str):
            os.write(2, f"{stop.code}\n".encode(errors="replace"))
        return not stop.code
    except BaseException as error:
        with contextlib.suppress(Exception):
            os.write(2, _explain(error).encode(errors="replace"))
        return False
    finally:
        if request["last"]:
            atexit._run_exitfuncs()
            for value in list(namespace.values()):
                if isinstance(value, io.IOBase):
                    with contextlib.suppress(Exception):
                        value.flush()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]


def _open_streams(stdin: str) -> None:
    """Real descriptors, since programs also read `open(0)` and `sys.stdin.buffer`."""
    with tempfile.TemporaryFile() if stdin else open(os.devnull, "rb") as file:  # noqa: PTH123
        if stdin:
            file.write(stdin.encode(errors="replace"))
            file.seek(0)
        if file.fileno():
            os.dup2(file.fileno(), 0)
        else:  # An earlier program closed descriptor 0, so this file took it.
            kept = os.dup(0)
            file.close()
            os.dup2(kept, 0)
            os.close(kept)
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
    return "".join(lines + traceback.format_exception_only(error))
