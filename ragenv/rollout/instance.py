"""One episode of a group while it is played. It keeps its game from holding up any other."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ragenv.config import TurnSettings
from ragenv.errors import Outage, UsageError
from ragenv.rollout.episode import Ending, Turn
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.seats import Seats
from ragenv.runtime.threads import in_callers_thread, in_thread
from ragenv.user.tracebacks import with_user_frames

T = TypeVar("T")

VALIDATION_ROUND = -1
"""The round whose random draws every validation and evaluation uses, so that results pair up."""


@dataclass(frozen=True, slots=True)
class Slot:
    """An episode's place in a run, which decides all its random draws."""

    tag: str
    run_seed: int
    round_index: int
    """Which batch of its stream the episode is in, from 0. Training step 1 plays round 0."""
    group: int
    member: int
    env_seed: int

    @property
    def place(self) -> str:
        """The text from which the seeds of its replies are made."""
        return f"{self.run_seed},{self.round_index},{self.group},{self.member}"


class Instance:
    def __init__(self, slot: Slot, pool: EnvPool, rules: TurnSettings) -> None:
        self.slot = slot
        self.game = Game(pool, rules)
        self.turns: list[Turn] = []
        self.seat: int | None = None
        self.seats: Seats | None = None
        """In self-play, where it meets the episodes that have the other seats."""
        self._is_threaded = pool.threaded
        self._in_call = False

    async def reset(self) -> None:
        seating = {"seat": self.seat, "shared": self.seats.shared} if self.seats else None
        await self.call(self.game.reset, self.slot.env_seed, seating)

    async def call(self, method: Callable[..., T], *args: Any) -> T:
        """Call a method of the game, in a thread if its environment blocks.

        The environment's errors, except `UsageError`, come out as `Outage`.
        """
        seconds = self.game.settings.seconds
        try:
            if not self._is_threaded:
                return in_callers_thread(method, *args)
            self._in_call = True
            async with asyncio.timeout(seconds) as limit:
                return await in_thread(self._call_in_thread, method, *args)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            if self._is_threaded and limit.expired():
                raise Outage(f"A call took over {seconds:g} s.") from None
            if isinstance(error, Outage):
                raise Outage(str(error)) from error
            cause = f"{type(error).__name__}: {error}"
            if isinstance(error, SystemExit):
                cause = f"The environment called sys.exit({error.code!r})."
            raise Outage(with_user_frames(cause, error)) from error

    async def wait_for_other_seats(self) -> float:
        """In self-play, let the other seats move. Returns the reward that their moves bring."""
        env = self.game.env
        if self.seats is None or not env.is_waiting:
            return 0.0
        if not await self.seats.wait_while(lambda: env.is_waiting):
            if self.seats.has_failed:
                raise Outage("The episode of another seat ended in an error.")
            env.forfeit()  # The seat whose turn it is has reached one of its limits.
        return await self.call(self.game.catch_up)

    def close(self) -> None:
        """An environment that is still in a call is abandoned, as nothing can stop its thread."""
        if self.seats:
            self.seats.leave(failed=self.game.ending in (None, Ending.ERROR))
        if not self._in_call:
            self.game.close()

    def _call_in_thread(self, method: Callable[..., T], *args: Any) -> T:
        try:
            return method(*args)
        finally:
            self._in_call = False
