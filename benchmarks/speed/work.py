"""What every side of a race provides, and how it is timed."""

import argparse
import importlib
import resource
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple


class Done(NamedTuple):
    """One repeat is over. The clock runs from one of these to the next."""

    calls: int = 1
    """The time is divided by this."""
    remark: str = ""
    """Evidence that both sides did the same work."""
    seconds: float | None = None
    """From a side that keeps its own clock."""
    peak_bytes: int | None = None
    """From a side whose work is done in another process: that process's peak memory."""


class Skipped(Exception):
    """A side cannot run, for the reason given."""


Side = Callable[[argparse.Namespace], Iterator[Done]]
"""Yields once when it is set up and warm, and then after each repeat."""


class Result(NamedTuple):
    seconds: float
    peak_gib: float
    """Of the GPU if one is used, and else of the process that does the work."""
    remark: str


def measure(race: str, name: str, args: argparse.Namespace) -> Result:
    side: Side = getattr(importlib.import_module(f"benchmarks.speed.{race}"), name)
    work, seconds = side(args), []
    next(work)
    for _ in range(args.repeats):
        start = time.perf_counter()
        done = next(work)
        if on_gpu := "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            sys.modules["torch"].cuda.synchronize()
        seconds.append((done.seconds or time.perf_counter() - start) / done.calls)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    peak = sys.modules["torch"].cuda.max_memory_allocated() if on_gpu else peak
    return Result(median(seconds), (done.peak_bytes or peak) / 2**30, done.remark)
