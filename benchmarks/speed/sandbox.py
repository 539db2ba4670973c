"""One isolated run of a short program that uses numpy and sympy."""

import argparse
import subprocess
import sys
from collections.abc import Iterator

import gymnasium

from benchmarks.speed.work import Done
from ragenv.chat.calls import write_call

_PROGRAM = "import numpy, sympy\nprint(numpy.arange(10).sum(), sympy.factorint(360))"


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    env, calls = gymnasium.make("ragenv:ragenv/CodeSandbox-v0"), 50
    while True:
        env.reset(seed=0)
        printed = {env.step(write_call("python", {"code": _PROGRAM}))[0] for _ in range(calls)}
        yield Done(calls, ", ".join(printed))


def interpreter(args: argparse.Namespace) -> Iterator[Done]:
    """A fresh interpreter in bubblewrap."""
    jail = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--unshare-all"]
    command = [*jail, sys.executable, "-I", "-c", _PROGRAM]
    while True:
        printed = subprocess.check_output(command, text=True, env={"OPENBLAS_NUM_THREADS": "1"})
        yield Done(remark=printed.strip())
