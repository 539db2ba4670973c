"""The warm parent, and the steps by which its child becomes a confined interpreter.

The parent never sees a program, a test or an answer, so no child inherits one.
"""

import contextlib
import gc
import importlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from . import kernel, landlock, runner, seccomp, stand_ins, wire

_CONTROL = 3
_OPEN_FILES = 64
_COMMON = "bisect collections decimal fractions functools heapq itertools math re statistics typing"
_HAS_EXITED = os.WEXITED | os.WNOHANG | os.WNOWAIT
_LINUX = sys.platform == "linux"


def parent() -> None:
    """Serve the host on standard input until it goes away, then end every child."""
    host = socket.socket(fileno=os.dup(0))
    plan, _ = _request(host)
    scratch = tempfile.mkdtemp(prefix="ragenv-sandbox-", dir=plan["scratch"])
    children: dict[int, str] = {}
    try:
        _warm_up(plan, Path(scratch, "packages"))
        wire.send(host, {"scratch": scratch})
        while True:
            request, descriptors = _request(host)
            reply: dict[str, Any]
            try:
                if "end" in request:
                    if request["grace"]:
                        _await_exit(request["end"])
                    reply = {"code": _end(request["end"], children.pop(request["end"]))}
                else:
                    reply = _start({**plan, **request["start"]}, scratch, descriptors)
                    children[reply["pid"]] = reply["folder"]
            except OSError as error:
                reply = {"error": str(error)}
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            wire.send(host, reply)
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid, folder in children.items():
            _end(pid, folder)
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Unloading the packages would take longer than all the rest.


def child() -> None:
    """The interpreter that bubblewrap starts."""
    plan = json.loads(sys.argv[1])
    sys.path.append(sys.argv[2])
    _confine_and_serve(plan)


def _request(host: socket.socket) -> tuple[Any, list[int]]:
    _, descriptors, *_ = socket.recv_fds(host, 1, 4)
    return wire.receive(host), descriptors


def _warm_up(plan: dict[str, Any], links: Path) -> None:
    links.mkdir()  # Imports go through links, so that any other package is simply not found.
    for name, target in plan.pop("package_files").items():
        (links / name).symlink_to(target)
    sys.path.append(str(links))
    for name in (*_COMMON.split(), *plan["packages"]):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    if "sympy" in sys.modules:  # Its first solve loads as much again.
        exec("from sympy import *; solve(Symbol('x') ** 2 - 2); str(simplify(sqrt(8) / 3))", {})
    exec(plan["warm_up"], {})
    if _LINUX:
        kernel.adopt_orphans()
    if plan["isolation"] == "landlock":
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 14), hard_limit))
        plan["rules"] = landlock.reading_rules([*plan.pop("readable"), str(links)])
        seccomp.common_filter()  # Cached here, so that no child has to build it.
    if _LINUX:
        plan["size"] = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    gc.freeze()  # A collection in a child would copy every page that holds an object.


def _start(plan: dict[str, Any], scratch: str, descriptors: list[int]) -> dict[str, Any]:
    folder = plan["folder"] or tempfile.mkdtemp(dir=scratch)
    if pid := os.fork():
        return {"pid": pid, "folder": folder}
    try:
        os.setsid()
        if _LINUX:
            kernel.die_with_parent()
        os.chdir(folder)
        if plan["isolation"] == "landlock":
            kernel.drop_privileges()
            landlock.restrict(plan["rules"], folder)
        for target, source in enumerate(descriptors):
            os.dup2(source, target)
        os.closerange(_CONTROL + 1, 1 << 14)
        if plan["isolation"] == "bubblewrap":
            command = plan.pop("command")
            fills = {"{folder}": folder, "{plan}": json.dumps(plan)}
            os.execv(command[0], [fills.get(word, word) for word in command])
        _confine_and_serve(plan)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _confine_and_serve(plan: dict[str, Any]) -> NoReturn:
    limits = {
        resource.RLIMIT_FSIZE: plan["file"],
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    if _LINUX:
        limits[resource.RLIMIT_AS] = plan["memory"] + plan["size"]
    for kind, limit in limits.items():
        _, hard_limit = resource.getrlimit(kind)
        if hard_limit >= 0:  # Negative means unlimited.
            limit = min(limit, hard_limit)
        resource.setrlimit(kind, (limit, limit))
    os.environ.pop("LD_LIBRARY_PATH", None)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = str(Path.cwd())
    control = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, _CONTROL)
    if plan["isolation"] != "none":
        kernel.drop_privileges()
        seccomp.restrict()
        stand_ins.install()
    control.sendall(b".")
    runner.serve(control)


def _await_exit(pid: int) -> None:
    for _ in range(100):
        if not hasattr(os, "waitid") or os.waitid(os.P_PID, pid, _HAS_EXITED):
            return
        time.sleep(0.001)


def _end(pid: int, folder: str) -> int:
    """Kill and reap a child's process group, which only an unisolated program can leave."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    _remove(folder)
    return code


def _remove(folder: str) -> None:
    """A program can make folders that are closed to their owner, or too deep for `rmtree`."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if Path(folder).exists():
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], stderr=subprocess.DEVNULL)
