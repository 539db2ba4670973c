"""Replaces the parts of the standard library that harmless code uses, but that confinement forbids."""

import importlib
import os
import shutil
import threading

_CORES = 4  # Pools start a thread for each core, and the number of threads is limited.
_RECURSIVE = 0


def install() -> None:
    # A copy gets its content, but not its original's mode and times.
    vars(shutil).update(copymode=_do_nothing, copystat=_do_nothing)
    vars(os).update(cpu_count=lambda: _CORES)
    vars(importlib.import_module("_multiprocessing")).update(SemLock=_ThreadLock)


def _do_nothing(*_: object, **__: object) -> None:
    pass


class _ThreadLock:
    """multiprocessing's lock, which even its pool of threads uses. The real one is a shared file."""

    SEM_VALUE_MAX = 2**31 - 1
    handle = 0
    name = None

    def __init__(self, kind: int, value: int, maxvalue: int, *_: object) -> None:
        self.maxvalue = maxvalue
        self._lock = threading.RLock() if kind == _RECURSIVE else threading.Semaphore(value)
        self.release = self._lock.release

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        if block and timeout is not None:
            return self._lock.acquire(timeout=timeout)
        return self._lock.acquire(block)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()
