"""`ragenv/BabyAI-v0`: the levels of minigrid's BabyAI, in words."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragenv.config.validation import Settings
from ragenv.core import StepResult
from ragenv.envs.base import TaskEnv
from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import UsageError, require, suggest
from ragenv.splits import Split
from ragenv.tasks.task_sets import Generated, SeededTask, from_seeds

ACTIONS = ("left", "right", "forward", "pick up", "drop", "toggle")
"""In the order of minigrid's numbers for them."""
_NOT_THINGS = ("unseen", "empty", "wall", "floor")
_DIRECTIONS = {"ahead": (0, -1), "left": (-1, 0), "right": (1, 0)}
_MOST_SUBGOALS = 5000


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
        self._view = _describe(seen)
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
        before, self._view = self._view, _describe(seen)
        changed = self._view != before or self._place() != place
        info = {"success": terminated and reward > 0, "valid": True, "effective": changed}
        return self._view, float(reward), terminated, truncated, info

    def solve(self) -> list[str] | None:
        """The play of BabyAI's own bot, which explores as a player must. None if it fails."""
        if self._plan is None and not self.is_over:
            self._plan = _plan_of_bot(self._world)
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


def _describe(observation: dict[str, Any]) -> str:
    """The mission, the nearest walls, and each thing in sight, from near to far.

    It tells no more than minigrid's own observation does.
    `image[x][y]` holds the numbers of a cell's kind, colour and state. The agent is in the middle of
    the last row and faces up, and its own cell holds what it carries.
    """
    cells = observation["image"].tolist()
    names = require("minigrid.core.constants", "babyai")
    own_x, own_y = len(cells) // 2, len(cells) - 1
    states = {number: state for state, number in names.STATE_TO_IDX.items()}
    things = []
    for x, column in enumerate(cells):
        for y, (kind_number, colour, state) in enumerate(column):
            if (kind := names.IDX_TO_OBJECT[kind_number]) not in _NOT_THINGS:
                name = f"{names.IDX_TO_COLOR[colour]} {kind}"
                name = f"{states[state]} {name}" if kind == "door" else name
                things.append((own_y - y, x - own_x, name))
    things.sort(key=lambda thing: thing[0] + abs(thing[1]))
    lines = [f"Goal: {observation['mission']}."]
    if walls := ", ".join(_walls(cells, names.OBJECT_TO_IDX["wall"])):
        lines.append(f"Wall: {walls}.")
    lines += [f"{name.capitalize()}: {_offset(ahead, right)}." for ahead, right, name in things]
    return "\n".join(lines)


def _walls(cells: list[list[list[int]]], wall: int) -> Iterator[str]:
    size = len(cells)
    for direction, (dx, dy) in _DIRECTIONS.items():
        for steps in range(1, size if dy else size // 2 + 1):
            if cells[size // 2 + dx * steps][size - 1 + dy * steps][0] == wall:
                yield f"{steps} {direction}"
                break


def _offset(ahead: int, right: int) -> str:
    parts = [f"{ahead} ahead"] if ahead else []
    if right:
        parts.append(f"{abs(right)} {'right' if right > 0 else 'left'}")
    return ", ".join(parts) or "you carry it"


class _BoundedStack(list[Any]):
    """In some worlds the bot sets itself subgoals for ever, without making a move."""

    added = 0

    def append(self, subgoal: Any) -> None:
        self.added += 1
        if self.added > _MOST_SUBGOALS:
            raise RecursionError
        super().append(subgoal)


def _plan_of_bot(world: Any) -> list[int] | None:
    """The actions with which BabyAI's bot wins from here, or None if it does not."""
    bots = require("minigrid.utils.baby_ai_bot", "babyai")
    world = copy.deepcopy(world)
    actions: list[int] = []
    try:
        bot = bots.BabyAIBot(world)
        bot.stack = _BoundedStack(bot.stack)
        while (action := bot.replan()) != world.actions.done:
            actions.append(int(action))
            _, reward, terminated, truncated, _ = world.step(action)
            if terminated or truncated:
                return actions if reward > 0 else None
    except Exception:  # The bot gives up by failing an assertion.
        return None
    return None
