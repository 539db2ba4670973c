"""Keeps a second run or evaluation out of a folder that is in use."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ragenv.errors import UsageError

LOCK_FILE = ".lock"


def contents(folder: Path) -> set[str]:
    """The names in a folder, apart from its lock."""
    return {path.name for path in folder.glob("*")} - {LOCK_FILE}


@contextlib.contextmanager
def locked(folder: Path, holder: str) -> Iterator[None]:
    """Make `folder` and lock it. If nothing is written there, nothing is left behind.

    `holder` says what locks it, for the message that a second one gets.
    """
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    descriptor = _acquire(folder, holder)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Another run may share a new parent folder.
            if not contents(folder):
                (folder / LOCK_FILE).unlink()
                for each in new_folders:
                    each.rmdir()
        os.close(descriptor)


def _acquire(folder: Path, holder: str) -> int:
    path = folder / LOCK_FILE
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"Cannot create {folder}: {error.strerror}.") from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise UsageError(
                f"Another {holder} is using {folder}. Choose another with --out."
            ) from None
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # Its last holder has just removed the file.
