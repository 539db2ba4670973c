"""Makes Ctrl-C and SIGTERM stop a run at a point from which it can be saved."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ragenv.terminal import Terminated

logger = logging.getLogger(__name__)

_ERRORS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Terminated}


class Interrupts:
    """The first signal raises its error at a safe moment. A second one raises it at once."""

    def __init__(self) -> None:
        self._earlier_handlers: dict[signal.Signals, Any] = {}
        self._was_signalled = False
        self._is_deferring = False
        self._pending: KeyboardInterrupt | None = None

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            for number in _ERRORS:
                self._earlier_handlers[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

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
