"""Starts the episodes of later steps early, so that they are played while the learner updates."""

import asyncio
from collections.abc import Awaitable, Callable

from ragenv.rollout import Episode
from ragenv_train.play.task_order import Position, TaskOrder

PlayStep = Callable[[int], Awaitable[list[Episode]]]
"""Plays the episodes of the step with that number."""


class PlayAhead:
    """With `steps_ahead=0`, no step is started before it is asked for."""

    def __init__(self, order: TaskOrder, steps_ahead: int, last_step: int) -> None:
        self._order = order
        self._steps_ahead = steps_ahead
        self._last_step = last_step
        self._started: dict[int, asyncio.Task[list[Episode]]] = {}
        self._positions_before: dict[int, Position] = {}

    async def episodes_of(self, step: int, play: PlayStep) -> list[Episode]:
        """Start this step and those ahead of it, unless they have been started, and wait for it."""
        furthest = max(step, min(step + self._steps_ahead, self._last_step))
        for coming in range(step, furthest + 1):
            if coming not in self._started:
                self._started[coming] = asyncio.create_task(self._play(coming, play))
        episodes = await self._started.pop(step)
        del self._positions_before[step]
        return episodes

    def position(self) -> Position:
        """The order's position before the steps that were started early. A resumed run replays those."""
        return next(iter(self._positions_before.values()), self._order.position())

    async def _play(self, step: int, play: PlayStep) -> list[Episode]:
        self._positions_before[step] = self._order.position()
        return await play(step)
