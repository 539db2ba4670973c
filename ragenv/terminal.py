"""What both commands do around their work."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from ragenv.errors import Outage, RunError, UsageError
from ragenv.tracebacks import with_user_frames


class Terminated(KeyboardInterrupt):
    """The process was sent a signal such as SIGTERM, which a training run treats like Ctrl-C."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        super().__init__(number)
        self.number = number


def run_command(work: Callable[[], int]) -> int:
    """Run `work`, turn its errors into messages, and return the exit status.

    That is 2 for the user's mistake, 1 if the work had to stop, and 128 plus the number of a signal.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Boards and replies are not ASCII.
    logging.basicConfig(format="%(message)s")
    for package in ("ragenv", "ragenv_train"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        return work()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, RunError, Outage, FloatingPointError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + (interrupt.number if isinstance(interrupt, Terminated) else signal.SIGINT)
    except SystemExit as stop:
        if stop.code:
            raise
        message = with_user_frames("error: sys.exit() was called before the work was done.", stop)
        print(printable(message), file=sys.stderr)
        return 1


@contextlib.contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """Within the block, SIGTERM acts as Ctrl-C, so that the processes which it started are ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _terminate(number: int, frame: object) -> None:
    raise Terminated(number)


def printable(text: str) -> str:
    """`text` without control characters, so that a model cannot send the terminal escape codes."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
