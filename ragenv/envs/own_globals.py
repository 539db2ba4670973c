"""Keeps another library from using the process's global random generators, and from printing."""

import contextlib
import io
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

_NUMPY: Any = np.random  # Its type stubs lack the functions that swap the generator.
_lock = threading.RLock()


class OwnGlobals:
    """One episode's own states of Python's and numpy's global generators."""

    def __init__(self, seed: int) -> None:
        self._python_state = random.Random(seed).getstate()
        self._numpy_generator: Any = np.random.PCG64(seed)

    @contextlib.contextmanager
    def in_place(self, quiet: bool = True) -> Iterator[None]:
        """Within the block, the global generators are these. Afterwards they are as they were."""
        with _lock, contextlib.redirect_stdout(io.StringIO() if quiet else sys.stdout):
            python_state = random.getstate()
            # Changing numpy's generator drops the spare normal value that it may be holding.
            numpy_state = _NUMPY.get_state(legacy=False)
            numpy_generator = _NUMPY.get_bit_generator()
            random.setstate(self._python_state)
            _NUMPY.set_bit_generator(self._numpy_generator)
            try:
                yield
            finally:
                self._python_state = random.getstate()
                random.setstate(python_state)
                _NUMPY.set_bit_generator(numpy_generator)
                _NUMPY.set_state(numpy_state)
