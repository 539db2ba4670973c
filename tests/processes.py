"""Runs the training command in a new process, without paying for torch's import each time."""

import atexit
import importlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ragenv_train.cli import main

# One server process imports these, and each new process is a fork of it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["tests.interpreter", "ragenv_train.run", "peft", "ragenv_train.cli", "tests.processes"]
)


def train_in_a_process(arguments, variables=None, prepare=None, seconds=400):
    """Like `subprocess.run` of the command. The process calls `prepare()` first."""
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch, "stdout"), Path(scratch, "stderr")
        environment = os.environ | (variables or {})
        process = FORKS.Process(target=_child, args=(arguments, environment, prepare, logs))
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
        stdout, stderr = (log.read_text("utf-8") for log in logs)
    return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def _child(arguments, environment, prepare, logs):
    os.environ.update(environment)
    for descriptor, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    if prepare:
        prepare()
    hooks = signal.getsignal(signal.SIGTERM), sys.excepthook
    status = main(arguments)
    assert (signal.getsignal(signal.SIGTERM), sys.excepthook) == hooks
    atexit._run_exitfuncs()  # Python runs these at its exit, but not at a fork's.
    sys.exit(status)


def signal_at_call(module, name, count, number):
    """For `prepare`: the process sends itself the signal `number` at that call of a function."""
    module, calls = importlib.import_module(module), itertools.count(1)
    original = getattr(module, name)

    def sabotaged(*args, **kwargs):
        if next(calls) == count:
            os.kill(os.getpid(), number)
        return original(*args, **kwargs)

    setattr(module, name, sabotaged)
