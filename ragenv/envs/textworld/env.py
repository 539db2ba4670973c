"""`ragenv/TextWorld-v0`."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from gymnasium.utils.seeding import np_random
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from ragenv.config.validation import Needs, Unless
from ragenv.core import StepResult
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.envs.textworld import challenges, games
from ragenv.envs.textworld.challenges import CookingSettings
from ragenv.envs.textworld.commands import BadCommand, clean
from ragenv.envs.textworld.games import GameFile
from ragenv.envs.textworld.workers import (
    CUSTOM_TASK,
    GameState,
    check_textworld,
    for_each_game,
    worker_for,
)
from ragenv.errors import UsageError
from ragenv.splits import Split
from ragenv.tasks.task_sets import paths_as_text

_Id = Annotated[int, Field(ge=0, lt=1 << 32)]
_Folder = Annotated[str, BeforeValidator(paths_as_text)]


class TextWorldOptions(EnvOptions):
    task: Annotated[str, Unless("games"), Unless("challenge")] = "w2-o3-q4"
    """`w2-o3-q4` generates games with 2 rooms, 3 objects and a quest of 4 steps, and other numbers
    work too. `tw-simple` generates TextWorld's simple games, which score each step of the quest."""
    challenge: Annotated[challenges.Challenge | None, Unless("games")] = None
    """One of TextWorld's challenges, in place of `task`: `cooking`, `coin_collector` or
    `treasure_hunter`."""
    level: Annotated[PositiveInt, Needs("challenge"), Unless("challenge", "cooking")] = 5
    """The difficulty of `coin_collector`, up to 300, or of `treasure_hunter`, up to 30."""
    cooking: Annotated[CookingSettings, Needs("challenge"), Needs("challenge", "cooking")] = (
        CookingSettings()
    )
    instance_ids: tuple[_Id, _Id] | dict[Split, tuple[_Id, _Id]] | None = None
    """Games are generated from the seeds in this range, given as its first and last. Each split
    may have its own range. By default it is 1 to 100,000."""
    games: _Folder | None = None
    """The `.z8` and `.json` games in this folder or `hf://` path replace the generated ones."""
    lists: Annotated[_Folder | None, Needs("games")] = None
    """This folder's `train.jsonl`, `validation.jsonl` and `test.jsonl` name each split's games."""
    reward: Literal["single", "dense"] = "single"
    """`single` pays 1 for a win. `dense` pays each rise in score, divided by the highest score."""
    admissible: bool = False
    """If true, the commands that work at each step are listed as the environment's actions."""
    max_steps: PositiveInt = 50
    """An episode is truncated after this many steps."""
    seconds: PositiveFloat = 20.0
    """If the game takes more seconds than this over one move, the episode ends in an error."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.task != "tw-simple" and not CUSTOM_TASK.fullmatch(self.task):
            raise ValueError(f"task must look like w2-o3-q4 or be tw-simple, not '{self.task}'.")
        if self.level > (last := challenges.LAST_LEVELS.get(str(self.challenge), self.level)):
            raise ValueError(f"{self.challenge} has the levels 1 to {last}.")
        ids = self.instance_ids
        ranges = sorted(ids.values() if isinstance(ids, dict) else filter(None, [ids]))
        if any(first > last for first, last in ranges):
            raise ValueError("instance_ids is (first, last), but first is the larger.")
        for one, other in itertools.pairwise(ranges):
            if other[0] <= one[1]:
                raise ValueError(f"The instance_ids {one} and {other} overlap.")
        return self


class TextWorldEnv(TaskEnv[GameFile]):
    """Finish a quest. `options` are the fields of `TextWorldOptions`."""

    instructions = "You are playing a text adventure. An action is a short command: go east."
    blocking = True

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = TextWorldOptions.parse(options)
        check_textworld("textworld")
        self.max_steps = settings.max_steps
        if settings.games:
            self.tasks = games.stored(settings.games, settings.lists, split)
        else:
            task = settings.task
            if settings.challenge:
                task = challenges.task_name(settings.challenge, settings.level, settings.cooking)
            self.tasks = games.generated(task, settings.instance_ids, split)

    def prepare(self, seeds: Sequence[int]) -> None:
        def build(seed: int) -> None:
            self.tasks.pick(seed, None, np_random(seed)[0]).build()

        for_each_game("Building TextWorld's games, only once", build, seeds)

    def seed_of(self, prefix: str, instance: int) -> int | None:
        """The seed of the game called `{prefix}_{instance}`, or None if it is not in this split."""
        if not isinstance(self.tasks, games.LazyGames):
            raise UsageError("To look games up by id, give instance_ids for each split, or lists.")
        task = "tw-simple" if prefix in ("tw_dense", "tw_simple") else prefix
        if not self._options.games and task != self._options.task:
            return None
        return self.tasks.seed_of(prefix, instance)

    def begin(self, task: GameFile) -> str:
        if self._options.admissible and not task.path.with_suffix(".json").exists():
            raise UsageError(f"admissible=true needs the .json file beside {task.path}.")
        task.build()
        self._advance_to(())
        self.goal = self._state.goal
        return f"{self.goal}\n{self._view(self._state.feedback)}"

    def play(self, action: str) -> StepResult:
        before = self._state
        try:
            self._advance_to((*self._history, clean(action)))
            feedback, valid = self._state.feedback, True
        except BadCommand as error:
            feedback, valid = str(error), False
        state = self._state
        if self._options.reward == "dense":
            reward = (state.score - before.score) / max(state.max_score, 1)
        else:
            reward = float(state.won)
        changed = state._replace(goal="", feedback="") != before._replace(goal="", feedback="")
        info = {"success": state.won, "valid": valid, "effective": changed}
        return self._view(feedback), reward, state.won or state.lost, False, info

    def solve(self) -> list[str] | None:
        """None if the quest can no longer be finished, or the game has no `.json`."""
        if not self.task.path.with_suffix(".json").exists():
            return None
        # The walkthrough reads the cookbook, as a player must. TextWorld's own plan skips that.
        walkthrough = games.cooking_walkthrough(self.task.path)
        if walkthrough and walkthrough[: len(self._history)] == self._history:
            return list(walkthrough[len(self._history) :])
        commands = self._state_after(self._history, "policy_commands").commands
        return list(commands) if commands or self._state.won else None

    def _advance_to(self, history: tuple[str, ...]) -> None:
        admissible = self._options.admissible
        self._state = self._state_after(history, "admissible_commands" if admissible else "")
        self._history = history
        self.actions = self._state.commands if admissible else None

    def _state_after(self, history: tuple[str, ...], listing: str) -> GameState:
        path = self.task.path
        return worker_for(path).play(path, history, listing, self._options.seconds)

    def _view(self, feedback: str) -> str:
        return f"Room: {self._state.room}\n{feedback}\n{self._state.inventory}"
