"""Where the loop's episodes come from. A new kind of episode is a new source, or a wrapper."""

from typing import Any, Protocol

from ragenv.rollout import Episode, Sampler


class Source(Protocol):
    async def play(self, sampler: Sampler, step: int) -> list[Episode]:
        """The episodes of training step `step`, which counts from 1. They come group by group."""
        ...

    def position(self) -> dict[str, Any]:
        """Whatever the source must remember in a checkpoint, as JSON data."""
        return {}

    def restore(self, position: dict[str, Any]) -> None:
        """Go back to a `position`."""
        return
