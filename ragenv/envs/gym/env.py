"""`ragenv/Gym-v0`."""

import contextlib
import copy
import functools
import random
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import field_validator

from ragenv.config.validation import Settings
from ragenv.core import Observation, StepResult, TextEnv
from ragenv.envs.base import TaskEnv
from ragenv.envs.gym.inner import Inner, Style, UnknownArgument, as_maker, made
from ragenv.envs.gym.rules import LastStep, why_unusable
from ragenv.envs.gym.table import Table
from ragenv.envs.gym.views import fingerprint
from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import UsageError
from ragenv.rollout.contract import checked_reset, checked_step, read_observation
from ragenv.rollout.game import listed_spelling
from ragenv.runtime.variables import temporary_variables
from ragenv.spaces import image_space
from ragenv.splits import SPLITS, Split, split_of, task_id
from ragenv.tasks.task_sets import SeededTask, from_seeds
from ragenv.user.code import warn_once
from ragenv.user.environments import Maker
from ragenv.user.imports import UserFunction

SUCCESS_RULES: dict[str, Callable[[LastStep], bool]] = {
    "terminated": lambda last: last.terminated,
    "survived": lambda last: not last.terminated,
    "rewarded": lambda last: last.terminated and last.reward > 0,
}

_STARTS_TO_TRY, _STARTS_FOR_SPLITS = 100, 40
_MOST_CONTENTS = 50_000
_TRIAL_EPISODES, _TRIAL_STEPS = 8, 8
# SDL, which draws for pygame, would look for a screen, and would swallow SIGTERM.
_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "SDL_NO_SIGNAL_HANDLERS": "1"}


class GymOptions(Settings):
    env: Any
    """A Gymnasium id, `module:Id-v0`, or a class or a function such as `file.py:Maze`. Every option
    that is not listed here is passed on to it."""
    actions: tuple[str, ...] | None = None
    """A name for each action, in the order of their numbers. By default they have the names that the
    environment or ragenv has for them, or else their numbers."""
    observation: Style = "text"
    """`text` is the environment's text rendering, or else a `description` of the observation's
    values. `image` is the observation's pixels, or else the environment's drawing."""
    success: Any = None
    """Which episodes are won: those that `terminated`, that `survived` to the time limit, that ended
    by being `rewarded`, whose return reaches a number, or for which a function returns true."""
    mask: bool = False
    """List only the actions that the environment's `action_mask` allows."""

    @field_validator("actions")
    @classmethod
    def _are_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names is not None and (mistake := why_unusable(names)):
            raise ValueError(mistake)
        return names and tuple(name.strip() for name in names)


@dataclass
class _Survey:
    """What resets and random moves have shown of an environment."""

    contents: dict[int, str] = field(default_factory=dict)
    """The text that tells a task from others, by its seed."""
    has_many_starts: bool | None = None
    move_cost: float = 0.0


@functools.lru_cache(maxsize=32)
def _survey_of(*identity: Hashable) -> _Survey:
    """Each episode of a batch makes its own environment. Those that are alike share one survey."""
    return _Survey()


class GymEnv(TaskEnv[SeededTask]):
    """Plays a Gymnasium environment with discrete actions. `options` are those of `GymOptions`."""

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        own = {key: options.pop(key) for key in GymOptions.model_fields if key in options}
        self._options = settings = GymOptions.parse(own)
        self._maker = maker = as_maker(settings.env)
        self._success_rule = _success_rule(settings.success)
        arguments = maker.ragenvs_arguments(split or "train") | options
        shows_images = settings.observation == "image"
        headless = temporary_variables(_HEADLESS) if shows_images else contextlib.nullcontext()
        with OwnGlobals(0).in_place(), headless:
            self._inner = inner = Inner(maker, arguments, settings.observation)
            self.names = self.actions = self._names()
            """The names of all actions, in the order of their numbers."""
            seen, info = checked_reset(inner.reset(0))
            _, images = read_observation(self._take_in(seen, info))
        identity = repr(inner.env.spec), fingerprint(arguments), inner.rules.task(seen)
        self._set_tasks(_survey_of(maker.constructor, *identity), split)
        self.instructions = "\n".join(filter(None, [inner.rules.instructions, inner.legend]))
        self.deterministic = inner.rules.deterministic
        self.is_slow = inner.rules.is_slow or shows_images
        if images:
            self.observation_space = image_space(images[0].size[::-1])

    @staticmethod
    def is_needed(maker: Maker, options: Mapping[str, Any]) -> bool:
        """Whether that environment must be played through this one: it neither takes nor gives text."""
        if isinstance(maker.constructor, type) and issubclass(maker.constructor, TextEnv):
            return False
        ours = {key for key in GymOptions.model_fields if not maker.takes(key)}
        with OwnGlobals(0).in_place():
            try:
                env = made(maker, {key: options[key] for key in options.keys() - ours})
            except Exception as error:
                if isinstance(error, UnknownArgument) or not maker.takes_any_keyword:
                    raise
                return False  # It may need one of the options that were left out.
            with contextlib.closing(env):
                actions = getattr(env, "action_space", None)
                if isinstance(actions, spaces.Text | None) or isinstance(env.unwrapped, TextEnv):
                    return False
                return not _gives_text(env)

    @property
    def table(self) -> Table | None:
        """The game's transitions, if they are known and say which episodes are won."""
        return None if self._success_rule else self._inner.rules.table

    @property
    def state_in_table(self) -> int:
        return int(self._inner.rules.world.s)

    def begin(self, task: SeededTask) -> Observation:
        self._guarded, self._total = self._guard(task.seed), 0.0
        with self._guarded():
            return self._take_in(*checked_reset(self._inner.reset(task.seed)))

    def play(self, action: str) -> StepResult:
        if (name := listed_spelling(action, self.names)) is None:
            info = {"success": False, "valid": False, "effective": False}
            return copy.deepcopy(self._observation), 0.0 - self.move_cost, False, False, info
        before = self._state
        with self._guarded():
            seen, reward, terminated, truncated, own = self._step(self.names.index(name))
            ends = bool(terminated or truncated)
            shown = self._take_in(seen, own, ends)
        self._total += reward
        last = LastStep(seen, reward, bool(terminated), bool(truncated), own, self._total)
        effective = last.terminated or self._state != before
        info = {"success": ends and self._is_won(last), "valid": True, "effective": effective}
        return shown, reward, last.terminated, last.truncated, info

    def solve(self) -> list[str] | None:
        """The oracle of a known game. It knows nothing of a `success` of the user's own."""
        plan = None if self.is_over or self._success_rule else self._inner.rules.solve()
        return [self.names[index] for index in plan] if plan else None

    def penalty_at_limit(self) -> float:
        return self._inner.rules.penalty_at_limit

    def close(self) -> None:
        self._inner.env.close()

    def _set_tasks(self, survey: _Survey, split: Split | None) -> None:
        self._contents = survey.contents
        if survey.has_many_starts is None:
            survey.move_cost = self._usual_cost()
            survey.has_many_starts = self._has_many_starts()
        self.move_cost, splits_itself = survey.move_cost, self._maker.takes("split")
        self.has_splits = survey.has_many_starts or splits_itself
        if survey.has_many_starts and not splits_itself:
            self.tasks = from_seeds(self._content, split, f"in {self._maker.name}.")
        else:
            self.tasks = _BySeed(self._content, split or "train")

    def _names(self) -> tuple[str, ...]:
        space: Any = self._inner.env.action_space
        numbers = map(str, range(space.start, space.start + space.n))
        names = self._options.actions
        if names is not None and len(names) != space.n:
            raise UsageError(f"{self._maker.name} has {space.n} actions, and not {len(names)}.")
        return tuple(names or self._inner.rules.names or numbers)

    def _step(self, index: int) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
        space: Any = self._inner.env.action_space
        return checked_step(self._inner.env.step(int(space.start) + index), self.names[index])

    def _take_in(self, seen: Any, info: Mapping[str, Any], ends: bool = False) -> Observation:
        if self._options.mask and not ends:
            if (allowed := _allowed(seen, info, len(self.names))) is None:
                raise UsageError(
                    f"mask=true needs an action_mask with {len(self.names)} entries in the info or "
                    f"the observation of {self._maker.name}."
                )
            self.actions = tuple(self.names[index] for index in allowed)
        self._state = self._inner.rules.state(seen)
        return self._inner.show(seen)

    def _is_won(self, last: LastStep) -> bool:
        won = (self._success_rule or self._inner.rules.is_won)(last)
        if won is None and not self._success_rule:
            warn_once(
                f"{self._maker.name} ended an episode without saying whether it was won, so it counts "
                f"as lost. Set the option success to {', '.join(SUCCESS_RULES)}, a return to reach "
                "or a function."
            )
        return bool(won)

    def _content(self, seed: int) -> str:
        """A text that tells the task of this seed from others. Finding it may reset the environment."""
        if (content := self._contents.get(seed)) is None:
            with self._guard(seed)():
                seen, info = checked_reset(self._inner.reset(seed))
            content = str(info["task_id"]) if "task_id" in info else self._inner.rules.task(seen)
            if len(self._contents) >= _MOST_CONTENTS:
                self._contents.clear()
            self._contents[seed] = content
        return content

    def _guard(self, seed: int) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """What keeps an episode from printing, and from the process's global random generators."""
        is_safe = self._inner.rules.is_well_behaved
        return contextlib.nullcontext if is_safe else OwnGlobals(seed).in_place

    def _has_many_starts(self) -> bool:
        """Whether there are enough different tasks, with some in each split, to hold any out."""
        ids = set()
        for seed in range(_STARTS_TO_TRY):
            ids.add(task_id(self._content(seed)))
            counts = Counter(map(split_of, ids))
            if len(ids) >= _STARTS_FOR_SPLITS and all(counts[split] > 1 for split in SPLITS):
                return True
        return False

    def _usual_cost(self) -> float:
        """What the median move costs, among the first few of some episodes of random play."""
        rng, count, rewards = random.Random(0), len(self.names), []
        for seed in range(_TRIAL_EPISODES):
            with self._guard(seed)():
                seen, info = checked_reset(self._inner.reset(seed))
                for _ in range(_TRIAL_STEPS):
                    index = rng.choice(_allowed(seen, info, count) or range(count))
                    seen, reward, terminated, truncated, info = self._step(index)
                    if terminated or truncated:
                        break
                    rewards.append(reward)
        return max(0.0, -statistics.median(rewards or [0]))


@dataclass
class _BySeed:
    """Tasks that ragenv does not divide by content. Each split still has seeds of its own."""

    content: Callable[[int], str]
    split: Split
    count: int | None = None

    def pick(self, seed: int | None, index: object, rng: np.random.Generator) -> SeededTask:
        if index is not None:
            raise UsageError("The index option needs tasks from a file; these go by seed.")
        own_seed = len(SPLITS) * int(rng.integers(1 << 29)) + SPLITS.index(self.split)
        return SeededTask(task_id(self.content(own_seed)), own_seed)


def _gives_text(env: Any) -> bool:
    """Its spaces may be mere placeholders, so this goes by what `reset` returns."""
    try:
        observation, _ = checked_reset(env.reset(seed=0))
    except Exception:  # The episodes will report that.
        return isinstance(getattr(env, "observation_space", None), spaces.Text | None)
    try:
        read_observation(observation)
    except UsageError:
        return False
    return True


def _allowed(observation: Any, info: Mapping[str, Any], count: int) -> list[int] | None:
    """The places of the actions that the environment's mask allows. None if it has no mask."""
    for source in (info, observation):
        if isinstance(source, Mapping) and np.shape(source.get("action_mask", ())) == (count,):
            return list(map(int, np.flatnonzero(source["action_mask"])))
    return None


def _success_rule(given: object) -> Callable[[LastStep], object] | None:
    if given is None:
        return None
    if isinstance(given, str) and given in SUCCESS_RULES:
        return SUCCESS_RULES[given]
    if isinstance(given, int | float) and not isinstance(given, bool):
        return lambda last: last.total >= given
    if not (callable(given) or (isinstance(given, str) and {":", "."} & set(given))):
        raise UsageError(
            f"success={given!r}: choose {', '.join(SUCCESS_RULES)}, a return to reach, or a "
            "function such as file.py:is_won."
        )
    function = UserFunction("success", given, LastStep._fields[:2], LastStep._fields[2:])
    return lambda last: function(*last[:2], **last._asdict())
