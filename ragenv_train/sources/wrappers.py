"""Sources that add something to another source."""

import asyncio
import logging
from typing import Any

from ragenv.errors import RunError, UsageError
from ragenv.rollout import Ending, Episode, Sampler
from ragenv_train.algorithms.filters import groups_with_spread
from ragenv_train.config.sources import RefillSettings
from ragenv_train.sources import Source
from ragenv_train.sources.tasks import TaskSource

logger = logging.getLogger(__name__)


class Wrapper(Source):
    """A source whose position is that of the source inside it."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def position(self) -> dict[str, Any]:
        return self.inner.position()

    def restore(self, position: dict[str, Any]) -> None:
        self.inner.restore(position)


class PlayedAhead(Wrapper):
    """Starts the next `steps_ahead` steps' episodes early, so that they overlap the updates."""

    def __init__(self, inner: Source, steps_ahead: int, last_step: int) -> None:
        super().__init__(inner)
        self._steps_ahead = steps_ahead
        self._last_step = last_step
        self._started: dict[int, asyncio.Task[list[Episode]]] = {}
        self._positions_before: dict[int, dict[str, Any]] = {}

    async def play(self, sampler: Sampler, step: int) -> list[Episode]:
        furthest = max(step, min(step + self._steps_ahead, self._last_step))
        for coming in range(step, furthest + 1):
            if coming not in self._started:
                self._started[coming] = asyncio.create_task(self._play(sampler, coming))
        episodes = await self._started.pop(step)
        del self._positions_before[step]
        return episodes

    def position(self) -> dict[str, Any]:
        """The position from before the steps that were started early, which a resumed run replays."""
        return next(iter(self._positions_before.values()), self.inner.position())

    async def _play(self, sampler: Sampler, step: int) -> list[Episode]:
        self._positions_before[step] = self.inner.position()
        return await self.inner.play(sampler, step)


class Refilled(Wrapper):
    """Plays more batches until `wanted` groups have spread (DAPO, arXiv 2503.14476).

    It returns all that was played, so that the training metrics stay those of all tasks.
    """

    def __init__(self, inner: TaskSource, settings: RefillSettings, wanted: int) -> None:
        super().__init__(inner)
        self._play_batch = inner.play
        self._settings, self._wanted = settings, wanted

    async def play(self, sampler: Sampler, step: int) -> list[Episode]:
        episodes = await self._play_batch(sampler, step)
        for _ in range(self._settings.rounds):
            if len(groups_with_spread(episodes, self._settings.metric)) >= self._wanted:
                break
            episodes += await self._play_batch(sampler, step, first_group=episodes[-1].group + 1)
        return episodes


class Checked(Wrapper):
    """Reports episodes that failed, and stops a run that gets nothing to train on."""

    def __init__(self, inner: Source, max_tokens: int, max_failed_steps: int | None = None) -> None:
        super().__init__(inner)
        self._max_tokens = max_tokens
        self._max_failed_steps = max_failed_steps
        self._failed_steps = 0

    async def play(self, sampler: Sampler, step: int) -> list[Episode]:
        episodes = await self.inner.play(sampler, step)
        errors = [episode.error for episode in episodes if episode.ending is Ending.ERROR]
        if errors:
            logger.warning("%d episodes failed and are left out: %s", len(errors), errors[0])
        if any(episode.trainable for episode in episodes):
            self._failed_steps = 0
            return episodes
        if not errors:
            raise UsageError(f"No first prompt fits in context.max_tokens={self._max_tokens}.")
        self._failed_steps += 1
        if self._failed_steps == self._max_failed_steps:
            raise RunError(
                f"For {self._failed_steps} steps, every episode failed in its environment: "
                f"{errors[0]}"
            )
        return episodes
