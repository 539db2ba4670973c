"""Ctrl-C and SIGTERM stop a run at a point from which it can be saved."""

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
        self._holding = False

    def __enter__(self) -> Self:
        main = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.signal(number, self._handle) for number in _SIGNALS if main}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        earlier, self._holding = self.received, True
        try:
            yield
        finally:
            self._holding = False
        if self.received and not earlier:
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        again, self.received = self.received is not None, number
        self.forced = self._holding and again
        if again or not self._holding:
            raise KeyboardInterrupt
        logger.warning("Finishing the step and saving. Ctrl-C again stops at once.")
