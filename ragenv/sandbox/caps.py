"""The caps on a program's files and threads, which the kernel does not enforce for every user."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

MAX_THREADS = 32
MAX_FILES = 256

_MAPPED_AND_DELETED = re.compile(rb" (\d+) +/.*ragenv-(?:sandbox|work).* \(deleted\)")


def broken_cap(folder: Path, proc: Path, disk_mib: int, known_sizes: dict[int, int]) -> str | None:
    """What the process at `proc` has overdone, if anything. `known_sizes` are bytes by inode."""
    cap = disk_mib << 20
    sizes: dict[int, int] = {}
    try:
        for status in chain(_beneath(folder), _open_and_deleted(proc)):
            sizes[status.st_ino] = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
            if len(sizes) > MAX_FILES:
                return f"making over {MAX_FILES} files and folders"
    except OSError:  # It is closed to its owner, or its path is too long. It could hold anything.
        return "making a folder that cannot be read"
    with contextlib.suppress(OSError):  # A file that is only mapped has no size that can be read.
        maps = (proc / "maps").read_bytes()
        if b"(deleted)" in maps:
            for inode in _MAPPED_AND_DELETED.findall(maps):
                sizes.setdefault(int(inode), cap)
    if sum((sizes | known_sizes).values()) > cap:
        return f"writing over {disk_mib} MiB"
    with contextlib.suppress(OSError):
        threads = (proc / "task").stat().st_nlink - 2  # A folder each, and . and ..
        if threads > MAX_THREADS:
            return f"starting over {MAX_THREADS} threads"
    return None


def _beneath(folder: Path) -> Iterator[os.stat_result]:
    """Each file and folder at any depth. The program may be removing them meanwhile."""
    waiting = [str(folder)]
    gone = contextlib.suppress(FileNotFoundError, NotADirectoryError)
    while waiting:
        with gone, os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with gone:
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)


def _open_and_deleted(proc: Path) -> Iterator[os.stat_result]:
    with contextlib.suppress(OSError), os.scandir(proc / "fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if not (status := entry.stat()).st_nlink:
                    yield status
