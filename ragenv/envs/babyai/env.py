"""`ragenv/BabyAI-v0`."""

import functools
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragenv.config.validation import Settings
from ragenv.core import StepResult
from ragenv.envs.babyai.view import describe
from ragenv.envs.base import TaskEnv
from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import UsageError, require, suggest
from ragenv.splits import Split
from ragenv.tasks.task_sets import Generated, SeededTask, from_seeds

ACTIONS = ("left", "right", "forward", "pick up", "drop", "toggle")
"""In the order of minigrid's numbers for them."""


class BabyAIOptions(Settings):
    level: str = "GoToLocal"
    """The level's name, which is minigrid's id without `BabyAI-` and the version."""


class BabyAIEnv(TaskEnv[SeededTask]):
    """Carry out an instruction in a grid world. `options` are the fields of `BabyAIOptions`."""

    instructions = (
        "You are in a grid of rooms, and see only what is in front of you. Left and right turn you "
        "on the spot. You pick up, drop and toggle in the cell that you face, and toggling opens or "
        "closes a door or a box. A locked door needs the key of its colour. To go to a thing, stand "
        "next to it and face it."
    )
    actions = ACTIONS
    is_slow = True

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._level = BabyAIOptions.parse(options).level
        if self._level not in (known := levels()):
            hint = suggest(self._level, known, list_all=False)
            raise UsageError(f"BabyAI has no level '{self._level}'. {hint}")
        self.tasks = _missions(self._level, split)

    def begin(self, task: SeededTask) -> str:
        self._world, seen = _start(self._level, task.seed)
        self._view = describe(seen)
        self._plan: list[int] | None = None
        return self._view

    def play(self, action: str) -> StepResult:
        name = " ".join(action.lower().split())
        if name not in ACTIONS:
            info = {"success": False, "valid": False, "effective": False}
            return self._view, 0.0, False, False, info
        number, place = ACTIONS.index(name), self._place()
        seen, reward, terminated, truncated, _ = self._world.step(number)
        self._plan = self._plan[1:] if self._plan and self._plan[0] == number else None
        before, self._view = self._view, describe(seen)
        changed = self._view != before or self._place() != place
        info = {"success": terminated and reward > 0, "valid": True, "effective": changed}
        return self._view, float(reward), terminated, truncated, info

    def solve(self) -> list[str] | None:
        """The play of BabyAI's own bot, which explores as a player must. None if it fails."""
        if self._plan is None and not self.is_over:
            self._plan = require("ragenv.envs.babyai.oracle", "babyai").plan(self._world)
        return [ACTIONS[number] for number in self._plan] if self._plan else None

    def _place(self) -> tuple[int, ...]:
        return (*self._world.agent_pos, self._world.agent_dir)


@functools.cache
def levels() -> dict[str, str]:
    """The latest Gymnasium id of each level, by the level's name."""
    with OwnGlobals(0).in_place():  # pygame prints a greeting.
        require("minigrid", "babyai")
    ids = sorted(name for name in gymnasium.registry if name.startswith("BabyAI-"))
    return {name.removeprefix("BabyAI-").rpartition("-v")[0]: name for name in ids}


def _start(level: str, seed: int) -> tuple[Any, dict[str, Any]]:
    """A new world and its first observation. Some levels would remember an earlier episode."""
    spec = gymnasium.spec(levels()[level])
    with OwnGlobals(seed).in_place():  # The generator prints each layout that it rejects.
        world = load_env_creator(str(spec.entry_point))(**spec.kwargs)
        return world, world.reset(seed=seed)[0]


@functools.lru_cache(maxsize=256)
def _missions(level: str, split: Split | None) -> Generated[SeededTask]:
    def content(seed: int) -> str:
        world, _ = _start(level, seed)
        return f"{world.mission}\n{world.hash()}"

    return from_seeds(content, split, f"in {level}.")
