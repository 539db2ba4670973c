"""Lets several episodes be the seats of one game, for self-play."""

import asyncio
from collections.abc import Callable
from typing import Any


class Seats:
    def __init__(self) -> None:
        self.shared: dict[str, Any] = {}
        """The environments of all the seats keep their game here."""
        self.has_failed = False
        """Whether the episode of some seat has ended in an error."""
        self._someone_left = False
        self._changed = asyncio.Event()

    async def wait_while(self, is_waiting: Callable[[], bool]) -> bool:
        """Wake the other seats, and wait for a turn. Returns False if a seat has left instead."""
        self._wake()
        while is_waiting() and not self._someone_left:
            await self._changed.wait()
        return not is_waiting()

    def leave(self, failed: bool) -> None:
        self.has_failed |= failed
        self._someone_left = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
