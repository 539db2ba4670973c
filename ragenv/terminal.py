"""What both commands do around their work."""

import io
import logging
import os
import sys
from collections.abc import Callable

from ragenv.errors import Outage, RunError, UsageError


def run_command(work: Callable[[], int]) -> int:
    """The exit status: 2 for the user's mistake, 1 if the work had to stop, 130 after Ctrl-C."""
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
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def printable(text: str) -> str:
    """Text from a model or an environment must not send escape sequences to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
