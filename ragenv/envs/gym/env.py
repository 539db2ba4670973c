"""`ragenv/Gym-v0`."""

import contextlib
import copy
import functools
import numbers
import random
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from pydantic import PositiveInt, field_validator

from ragenv.config.settings import EnvSettings
from ragenv.config.validation import Settings
from ragenv.core import Observation, StepResult
from ragenv.envs.base import TaskEnv
from ragenv.envs.gym.inner import Inner, Style, as_maker
from ragenv.envs.gym.rules import LastStep, why_unusable
from ragenv.envs.gym.success import SUCCESS_RULES, success_rule
from ragenv.envs.gym.table import Table
from ragenv.envs.gym.textual import made_if_textual
from ragenv.envs.gym.views import fingerprint
from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import UsageError, first_line
from ragenv.rollout.contract import BadResult, checked_reset, checked_step, read_observation
from ragenv.rollout.game import listed_spelling
from ragenv.runtime.variables import temporary_variables
from ragenv.spaces import image_space
from ragenv.splits import SPLITS, Split, split_of, task_id
from ragenv.tasks.task_sets import SeededTask, from_seeds
from ragenv.user.code import warn_once
from ragenv.user.environments import Maker
from ragenv.user.tracebacks import with_user_frames

_STARTS_TO_TRY, _STARTS_FOR_SPLITS = 100, 40
_MOST_CONTENTS = 50_000
_TRIAL_EPISODES, _TRIAL_STEPS = 8, 8
_MANY_ACTIONS = 10
_CLASHING_OPTIONS = ("actions", "observation", "success", "mask")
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
    max_episode_steps: PositiveInt | None = None
    """The environment's time limit, in place of the one that its id is registered with."""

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
    is_done: bool = False
    repeats: bool = False
    """Whether a seed always gives the same task."""
    has_many_starts: bool = False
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
        self._success_rule = success_rule(settings.success)
        for key in filter(maker.takes, sorted(own.keys() & _CLASHING_OPTIONS)):
            warn_once(
                f"ragenv reads the option {key} itself, so {maker.name} does not get it. To set its "
                "own parameter of that name, play a function that makes it."
            )
        self._arguments = maker.ragenvs_arguments(split or "train") | options
        shows_images = settings.observation == "image"
        headless = temporary_variables(_HEADLESS) if shows_images else contextlib.nullcontext()
        with _failures_explained(maker.name):
            with OwnGlobals(0).in_place(), headless:
                self._inner = inner = self._new_inner(settings.observation)
                self.names = self.actions = self._names()
                """The names of all actions, in the order of their numbers."""
                seen, info = checked_reset(inner.reset(0))
                _, images = read_observation(self._take_in(seen, info))
            identity = repr(inner.env.spec), fingerprint(self._arguments), inner.rules.task(seen)
            self._set_tasks(_survey_of(maker.constructor, settings.mask, *identity), split)
        self.instructions = "\n".join(filter(None, [inner.rules.instructions, inner.legend]))
        self.deterministic = inner.rules.deterministic
        self.is_slow = inner.rules.is_slow or shows_images or len(self.names) > _MANY_ACTIONS
        if images:
            self.observation_space = image_space(images[0].size[::-1])

    @staticmethod
    def made_if_textual(maker: Maker, options: Mapping[str, Any]) -> gymnasium.Env[Any, Any] | None:
        """That environment, if it takes or gives text. None if it must be played through this one."""
        return made_if_textual(maker, options, GymOptions.model_fields.keys())

    def warn_if_cut_short(self, tag: str, max_actions: int) -> None:
        """Only a known game that is won by reaching a goal is meant to end before its time limit."""
        limit, rules = self._inner.time_limit, self._inner.rules
        is_default = max_actions == EnvSettings.model_fields["max_actions"].default
        is_meant = rules.has_goal and not (self._success_rule or is_default)
        if limit and limit > max_actions and not is_meant:
            warn_once(
                f"{self._maker.name} has a time limit of {limit} steps, but envs.{tag}.max_actions "
                f"ends an episode after {max_actions}, which then counts as lost. Raise that and "
                f"turn.max_turns, or shorten the game with the option max_episode_steps={max_actions}."
            )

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
        if (name := listed_spelling(action, self.actions)) is None:
            info: dict[str, Any] = {"success": False, "valid": False, "effective": False}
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
        if isinstance(metrics := own.get("metrics"), Mapping):
            info["metrics"] = {key: n for key, n in metrics.items() if isinstance(n, numbers.Real)}
        return shown, reward, last.terminated, last.truncated, info

    def solve(self) -> list[str] | None:
        """The oracle of a known game. It knows nothing of a `success` of the user's own."""
        plan = None if self.is_over or self._success_rule else self._inner.rules.solve()
        return [self.names[index] for index in plan] if plan else None

    def penalty_at_limit(self) -> float:
        return self._inner.rules.penalty_at_limit

    def close(self) -> None:
        self._inner.env.close()

    def _new_inner(self, style: Style) -> Inner:
        return Inner(self._maker, self._arguments, style, self._options.max_episode_steps)

    def _set_tasks(self, survey: _Survey, split: Split | None) -> None:
        self._contents = survey.contents
        if not survey.is_done:
            survey.move_cost, survey.repeats = self._usual_cost(), self._repeats()
            survey.has_many_starts = survey.repeats and self._has_many_starts()
            survey.is_done = True
        if not survey.repeats:
            warn_once(
                f"{self._maker.name} does not give the same task for the same seed, so ragenv can "
                "hold none out, and a run cannot be repeated. Its reset() must call "
                "super().reset(seed=seed), and draw the whole task from self.np_random."
            )
        own_cost = getattr(self._inner.rules.world, "move_cost", None)
        self.move_cost = abs(own_cost) if isinstance(own_cost, int | float) else survey.move_cost
        splits_itself = self._maker.takes("split")
        self.has_splits = survey.has_many_starts or splits_itself
        if survey.has_many_starts and not splits_itself:
            self.tasks = from_seeds(self._content, split, f"in {self._maker.name}.")
        else:
            self.tasks = _BySeed(self._content, split or "train")

    def _names(self) -> tuple[str, ...]:
        space: Any = self._inner.env.action_space
        numerals = map(str, range(space.start, space.start + space.n))
        names = self._options.actions
        if names is not None and len(names) != space.n:
            raise UsageError(f"{self._maker.name} has {space.n} actions, and not {len(names)}.")
        return tuple(names or self._inner.rules.names or numerals)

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
            content = self._content_in(self._inner, seed)
            if len(self._contents) >= _MOST_CONTENTS:
                self._contents.clear()
            self._contents[seed] = content
        return content

    def _content_in(self, inner: Inner, seed: int) -> str:
        with self._guard(seed)():
            seen, info = checked_reset(inner.reset(seed))
        return inner.rules.task(seen) if info.get("task_id") is None else str(info["task_id"])

    def _guard(self, seed: int) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """What keeps an episode from printing, and from the process's global random generators."""
        is_safe = self._inner.rules.is_well_behaved
        return contextlib.nullcontext if is_safe else OwnGlobals(seed).in_place

    def _repeats(self) -> bool:
        """Whether a new environment has the same tasks as this one, which has been played."""
        with OwnGlobals(0).in_place():
            new = self._new_inner("description")
            with contextlib.closing(new.env):
                seeds = range(_TRIAL_EPISODES)
                return all(self._content(seed) == self._content_in(new, seed) for seed in seeds)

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
                    allowed = _allowed(seen, info, count)
                    index = rng.choice((self._options.mask and allowed) or range(count))
                    try:
                        seen, reward, terminated, truncated, info = self._step(index)
                    except Exception as error:
                        if allowed and index not in allowed:
                            error.add_note("Set mask=true, to keep to its action_mask.")
                        raise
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


@contextlib.contextmanager
def _failures_explained(name: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, gymnasium.error.Error):
        raise
    except Exception as error:
        kind = "" if isinstance(error, BadResult) else f"{type(error).__name__}: "
        cause = kind + first_line(error)
        message = with_user_frames(f"{name} failed when ragenv tried it out. {cause}", error)
        raise UsageError("\n".join([message, *getattr(error, "__notes__", ())])) from error


def _allowed(observation: Any, info: Mapping[str, Any], count: int) -> list[int] | None:
    """The places of the actions that the environment's mask allows. None if it has no mask."""
    for source in (info, observation):
        if isinstance(source, Mapping) and np.shape(source.get("action_mask", ())) == (count,):
            return list(map(int, np.flatnonzero(source["action_mask"])))
    return None
