"""The source for environments: an order chooses each step's tasks, and a player plays them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ragenv.rollout import Episode, Sampler
from ragenv.rollout.state_manager import Task
from ragenv_train.sources import Source


class Player(Protocol):
    async def play(self, sampler: Sampler, step: int, tasks: Mapping[int, Task]) -> list[Episode]:
        """A group of episodes on each task. The keys of `tasks` become the groups' numbers."""
        ...


class TaskOrder(Protocol):
    def next_tasks(self) -> list[Task]: ...

    def observe(self, episodes: Sequence[Episode]) -> None:
        """Take note of how some tasks went."""
        return

    def position(self) -> dict[str, Any]:
        return {}

    def restore(self, position: dict[str, Any]) -> None:
        return


class TaskSource(Source):
    def __init__(self, order: TaskOrder, player: Player) -> None:
        self._order, self._player = order, player

    async def play(self, sampler: Sampler, step: int, first_group: int = 0) -> list[Episode]:
        """A group's number decides its random draws, so a step's further batches must number on."""
        tasks = dict(enumerate(self._order.next_tasks(), start=first_group))
        episodes = await self._player.play(sampler, step, tasks)
        self._order.observe(episodes)
        return episodes

    def position(self) -> dict[str, Any]:
        return self._order.position()

    def restore(self, position: dict[str, Any]) -> None:
        self._order.restore(position)


class SameTasks(TaskOrder):
    def __init__(self, tasks: list[Task]) -> None:
        self._tasks = tasks

    def next_tasks(self) -> list[Task]:
        return self._tasks


class NewTasks(TaskOrder):
    """Each tag gets its share of the groups, and its environment seeds count up."""

    def __init__(self, shares: Mapping[str, int], first_seeds: Mapping[str, int]) -> None:
        self._shares = dict(shares)
        self._next_seeds = dict(first_seeds)

    def next_tasks(self) -> list[Task]:
        tasks = []
        for tag, count in self.shares().items():
            tasks += [(tag, self._next_seeds[tag] + n) for n in range(count)]
            self._next_seeds[tag] += count
        return tasks

    def shares(self) -> dict[str, int]:
        """How many groups each tag gets now."""
        return self._shares

    def position(self) -> dict[str, Any]:
        return {"next_seeds": dict(self._next_seeds)}

    def restore(self, position: dict[str, Any]) -> None:
        self._next_seeds |= position.get("next_seeds", {})
