"""`ragenv/BabyAI-v0`: the levels of minigrid's BabyAI, in words or in pictures."""

import copy
import functools
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragenv.config.validation import Settings
from ragenv.core import Observation, StepResult
from ragenv.envs import minigrid_views
from ragenv.envs.base import TaskEnv
from ragenv.envs.minigrid_views import ACTIONS
from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import UsageError, require, suggest
from ragenv.spaces import image_space
from ragenv.splits import Split
from ragenv.tasks.task_sets import Generated, SeededTask, from_seeds

_VIEW_CELLS = 7
_MOST_SUBGOALS = 5000


class BabyAIOptions(Settings):
    level: str = "GoToLocal"
    """The level's name, which is minigrid's id without `BabyAI-` and the version."""
    observation: Literal["words", "image"] = "words"
    """Whether the agent's own view is told in `words`, or is an `image`. The mission is always text."""


class BabyAIEnv(TaskEnv[SeededTask]):
    """Carry out an instruction in a grid world. `options` are the fields of `BabyAIOptions`."""

    actions = ACTIONS
    is_slow = True

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings = BabyAIOptions.parse(options)
        self._level, self._shows_images = settings.level, settings.observation == "image"
        if self._level not in (known := levels()):
            hint = suggest(self._level, known, list_all=False)
            raise UsageError(f"BabyAI has no level '{self._level}'. {hint}")
        self.tasks = _missions(self._level, split)
        self.instructions = minigrid_views.RULES
        if self._shows_images:
            self.instructions += f"\n{minigrid_views.PICTURE_LEGEND}"
            self.observation_space = image_space((_VIEW_CELLS * minigrid_views.TILE,) * 2)

    def begin(self, task: SeededTask) -> Observation:
        self._world, self._seen = _start(self._level, task.seed)
        self._plan: list[int] | None = None
        return self._view()

    def play(self, action: str) -> StepResult:
        name = " ".join(action.lower().split())
        if name not in ACTIONS:
            info = {"success": False, "valid": False, "effective": False}
            return self._view(), 0.0, False, False, info
        number, before = ACTIONS.index(name), self._state()
        self._seen, reward, terminated, truncated, _ = self._world.step(number)
        self._plan = self._plan[1:] if self._plan and self._plan[0] == number else None
        changed = self._state() != before
        info = {"success": terminated and reward > 0, "valid": True, "effective": changed}
        return self._view(), float(reward), terminated, truncated, info

    def solve(self) -> list[str] | None:
        """The play of BabyAI's own bot, which explores as a player must. None if it fails."""
        if self._plan is None and not self.is_over:
            self._plan = _plan_of_bot(self._world)
        return [ACTIONS[number] for number in self._plan] if self._plan else None

    def _view(self) -> Observation:
        if not self._shows_images:
            return minigrid_views.in_words(self._seen)
        text, image = minigrid_views.mission(self._seen), minigrid_views.as_picture(self._seen)
        return {"text": text, "image": image}

    def _state(self) -> tuple[object, ...]:
        return (*self._world.agent_pos, self._world.agent_dir, self._seen["image"].tobytes())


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
        return minigrid_views.task_of(_start(level, seed)[0])

    return from_seeds(content, split, f"in {level}.")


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
