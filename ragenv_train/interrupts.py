"""Ctrl-C and SIGTERM stop a run at a point from which it can be saved."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Self

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """A signal raises `KeyboardInterrupt`: at once, or at the end of a `held` block."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.forced = False
        """A second signal broke into a held block, so the state may be half changed."""
        self._holding = self._due = False

    def __enter__(self) -> Self:
        main = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.signal(number, self._handle) for number in _SIGNALS if main}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        self._raise_if_due()

    def _handle(self, number: int, _: object) -> None:
        again, self.received = self.received is not None, number
        self.forced, self._due = self._holding and again, not again
        if again:
            raise KeyboardInterrupt
        if self._holding:
            logger.warning("Finishing the step and saving. Ctrl-C again stops at once.")
            return
        try:  # Between two tasks, so that none of them ends in this exception.
            asyncio.get_running_loop().call_soon_threadsafe(self._raise_if_due)
        except RuntimeError:
            self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._due and not self._holding:
            self._due = False
            raise KeyboardInterrupt
