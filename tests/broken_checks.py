"""Checks that end in every way that one can. They import little, so their processes start fast."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ragenv_train.self_test import Skipped


def litters():
    for folder in (Path.cwd(), Path.home(), Path(tempfile.gettempdir())):
        (folder / "litter").touch()
    print("noise")
    return "3 files"


def skips():
    raise Skipped("no such device")


def raises():
    raise ValueError("a wrong answer")


def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


def exits():
    sys.exit(0)


def hangs():
    Path(os.environ["PID_FILE"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)
