"""Makes Ctrl-C and SIGTERM stop a run at a point from which it can be saved."""

import asyncio
import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Iterator

from ragenv.terminal import Terminated

logger = logging.getLogger(__name__)

_ERRORS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Terminated}


@contextlib.contextmanager
def restoring_hooks() -> Iterator[None]:
    """Afterwards, put back the signal handlers and hooks that `Interrupts`, Ray and W&B replace."""
    handlers = {number: signal.getsignal(number) for number in _signals()}
    hooks = sys.excepthook, sys.exit
    try:
        yield
    finally:
        sys.excepthook, sys.exit = hooks
        for number, handler in handlers.items():
            if handler is not None:  # One that was set outside Python cannot be put back.
                signal.signal(number, handler)


def _signals() -> list[signal.Signals]:
    """Only the main thread may set handlers."""
    return list(_ERRORS) if threading.current_thread() is threading.main_thread() else []


class Interrupts:
    """Takes over both signals. The first raises its error at a safe moment, and a second at once."""

    def __init__(self) -> None:
        self._was_signalled = False
        self._is_deferring = False
        self._pending: KeyboardInterrupt | None = None
        for number in _signals():
            signal.signal(number, self._handle)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A first signal within the block waits for its end."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        self._raise_pending()

    def _handle(self, number: int, _: object) -> None:
        error = _ERRORS[signal.Signals(number)]()
        if self._was_signalled:
            self._pending = None
            raise error
        self._was_signalled = True
        self._pending = error
        if self._is_deferring:
            logger.warning("Finishing the step and saving. Ctrl-C again stops at once.")
        elif loop := asyncio._get_running_loop():
            # It is raised between two tasks, so that none of them ends in this error.
            loop.call_soon_threadsafe(self._raise_pending)
        else:
            self._raise_pending()

    def _raise_pending(self) -> None:
        if self._pending is not None and not self._is_deferring:
            error, self._pending = self._pending, None
            raise error
