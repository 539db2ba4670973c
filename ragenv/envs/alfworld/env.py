"""`ragenv/ALFWorld-v0`."""

import importlib.util
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from gymnasium.utils.seeding import np_random
from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from ragenv.core import StepResult
from ragenv.envs.alfworld import games
from ragenv.envs.alfworld.games import GameFile, Rooms, View
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.envs.textworld.workers import check_textworld, for_each_game, worker_for
from ragenv.errors import missing_extra
from ragenv.rollout.game import listed_spelling
from ragenv.splits import Split
from ragenv.tasks.task_sets import Files, paths_as_text
from ragenv.user.metrics import log_metric

_GOAL = re.compile(r"Your task is to:.*")
_REFUSAL = "Nothing happens."
_SECONDS = 120.0


class ALFWorldOptions(EnvOptions):
    games: Files | None = None
    """The folder that ALFWorld's download has filled, a part of it, or a folder for each split. By
    default it is `$ALFWORLD_DATA`, or else `~/.cache/alfworld`."""
    val_rooms: Rooms = "seen"
    """Whether validation plays ALFWorld's `seen` games, or the `unseen` ones that are the test."""
    lists: Annotated[str | None, BeforeValidator(paths_as_text)] = None
    """This folder's `train.jsonl`, `validation.jsonl` and `test.jsonl` name each split's games."""
    admissible: bool = True
    """If true, the commands that work at each step are listed as the environment's actions."""
    win_reward: PositiveFloat = 1.0
    """What a win earns. Every other step earns 0."""
    max_steps: PositiveInt | None = 50
    """An episode is truncated after this many steps. With `null`, only the task's limits end it."""

    @model_validator(mode="after")
    def _split_in_one_way(self) -> Self:
        ways = {
            "a folder for each split": isinstance(self.games, dict),
            "lists": self.lists is not None,
            "val_rooms": self.val_rooms != "seen",
        }
        if len(given := [way for way, is_given in ways.items() if is_given]) > 1:
            raise ValueError(f"Give only one of {' and '.join(given)}: each chooses the splits.")
        return self


class ALFWorldEnv(TaskEnv[GameFile]):
    """Do a household task. `options` are the fields of `ALFWorldOptions`.

    Only a command that the game itself has listed reaches it, so no text of a model's ever does.
    """

    instructions = (
        "You are in a room of a house, and have a task to do. An action is one command, such as: "
        "go to shelf 1. You can carry one object at a time."
    )
    blocking = True

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = ALFWorldOptions.parse(options)
        _check_packages()
        self.max_steps = settings.max_steps
        where, split = settings.games or games.default_folder(), split or "train"
        if isinstance(where, dict):
            self.tasks = games.in_folders(where, split)
        elif settings.lists:
            self.tasks = games.in_lists(where, settings.lists, split)
        else:
            self.tasks = games.in_download(where, split, settings.val_rooms)

    def prepare(self, seeds: Sequence[int]) -> None:
        def load(seed: int) -> None:
            _ask("play", self.tasks.pick(seed, None, np_random(seed)[0]), ())

        for_each_game("Loading ALFWorld's games", load, seeds)

    def begin(self, task: GameFile) -> str:
        self._advance_to(())
        self._plan: tuple[str, ...] | None = None
        self.goal = " ".join(_GOAL.findall(self._view.feedback))
        # An episode that never plays a listed command has no step to report its loss.
        log_metric(f"success_{task.task_type}", 0)
        return self._view.feedback

    def play(self, action: str) -> StepResult:
        command = listed_spelling(action, self._view.commands)
        if command is not None:
            self._advance_to((*self._history, command))
            self._plan = self._plan[1:] if self._plan and self._plan[0] == command else None
        view, valid = self._view, command is not None
        info = {
            "success": view.won,
            "valid": valid,
            "effective": valid and view.changed,
            "metrics": {f"success_{self.task.task_type}": float(view.won)},
        }
        reward = self._options.win_reward * view.won
        return view.feedback if valid else _REFUSAL, reward, view.won, False, info

    def solve(self) -> list[str] | None:
        """A shortest plan. The planner knows where every object is, so it never searches for one."""
        if self._plan is None:
            self._plan = _ask("solve", self.task, self._history)
        return None if self._plan is None else list(self._plan)

    def _advance_to(self, history: tuple[str, ...]) -> None:
        self._view: View = _ask("play", self.task, history)
        self._history = history
        self.actions = self._view.commands if self._options.admissible else None


def _ask(function: str, game: GameFile, history: tuple[str, ...]) -> Any:
    name = f"ragenv.envs.alfworld.engine:{function}"
    return worker_for(game.path).ask(name, (game, history), _SECONDS)


def _check_packages() -> None:
    check_textworld("alfworld")
    if not importlib.util.find_spec("fast_downward"):
        raise missing_extra("fast-downward-textworld", "alfworld")
