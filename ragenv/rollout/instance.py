"""One environment for the length of one episode: budgets, penalties and the reason it ended."""

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

from ragenv.config import EnvSettings, TurnSettings
from ragenv.errors import UsageError
from ragenv.rollout.episode import Ending, Outcome
from ragenv.rollout.pool import Env, EnvPool
from ragenv.rollout.wording import Situation

T = TypeVar("T")


class EnvFailure(Exception):
    """The environment raised, or broke its contract. This is not the agent's doing."""


@dataclass(frozen=True, slots=True)
class Slot:
    """An episode's place in a run, which decides all its random draws."""

    tag: str
    run_seed: int
    step: int
    group: int
    member: int
    env_seed: int


class Instance:
    def __init__(
        self,
        slot: Slot,
        pool: EnvPool,
        settings: EnvSettings,
        turns: TurnSettings,
        threads: Executor,
    ) -> None:
        self.slot = slot
        self.task_id: str | None = None
        self.instructions = self.observation = ""
        self.success = False
        self.ending: Ending | None = None
        self._pool, self._settings, self._turns, self._threads = pool, settings, turns, threads
        self._actions: tuple[str, ...] | None = None
        self._actions_left, self._turns_left = settings.max_actions, turns.max_turns
        self._env: Env | None = None

    @property
    def situation(self) -> Situation:
        return Situation(
            self.instructions,
            self.observation,
            self._actions,
            self._actions_left,
            min(self._turns.max_actions, self._settings.max_actions),
        )

    async def reset(self) -> None:
        await self._call(self._reset)

    async def act(self, actions: Sequence[str], cut_off: bool = False) -> Outcome:
        """Play one turn: the recognised actions, in order, while the episode lasts."""
        return await self._call(self._act, tuple(actions[: self._turns.max_actions]), cut_off)

    def release(self) -> None:
        """Hand the environment back, unless the episode did not end in good order."""
        if self._env is not None:
            self._pool.release(self._env, reusable=self.ending not in (None, Ending.ERROR))
            self._env = None

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        try:
            if not self._settings.threaded:
                return function(*args)
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        except UsageError:
            raise
        except Exception as error:
            self.ending, self.success = Ending.ERROR, False
            raise EnvFailure(f"{type(error).__name__}: {error}") from error

    def _reset(self) -> None:
        self._env = self._pool.acquire()
        observation, info = self._env.reset(seed=self.slot.env_seed)
        self.task_id = None if info.get("task_id") is None else str(info["task_id"])
        override = self._settings.instructions
        own = getattr(self._env.unwrapped, "instructions", None) or ""
        self.instructions = own if override is None else override
        self._observe(self._env, observation)

    def _act(self, proposed: tuple[str, ...], cut_off: bool) -> Outcome:
        executed: list[str] = []
        rewards: list[float] = []
        known = [name for action in proposed if (name := self._recognise(action)) is not None]
        valid, effective = len(known), 0
        for action in known[: self._actions_left]:
            reward, info = self._step(action)
            executed.append(action)
            rewards.append(reward)
            understood = bool(info.get("valid", True))
            valid -= not understood
            effective += bool(info.get("effective", understood))
            if self.ending:
                break
        self._actions_left -= len(executed)
        self._turns_left -= 1
        if not self.ending and not (self._actions_left and self._turns_left):
            self.ending = Ending.TURN_LIMIT if self._actions_left else Ending.ACTION_LIMIT
        penalty = 0.0 if 0 < valid == len(proposed) else self._turns.format_penalty
        penalty = self._turns.length_penalty if cut_off else penalty
        return Outcome(proposed, tuple(executed), valid, effective, math.fsum(rewards), penalty)

    def _step(self, action: str) -> tuple[float, dict[str, Any]]:
        assert self._env is not None
        observation, reward, terminated, truncated, info = self._env.step(action)
        if not math.isfinite(reward):
            raise ValueError(f"the reward for {action!r} is {reward}")
        self._observe(self._env, observation)
        if terminated or truncated:
            self.ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
            self.success = bool(info.get("success", False))
        return float(reward), info

    def _observe(self, env: Env, observation: object) -> None:
        if not isinstance(observation, str):
            kind = type(observation).__name__
            raise UsageError(f"{self._settings.id} must give text observations, not {kind}.")
        self.observation = observation
        listed = getattr(env.unwrapped, "actions", None)
        self._actions = None if listed is None else tuple(listed)

    def _recognise(self, action: str) -> str | None:
        """The listed spelling of `action`. An environment with no list takes anything."""
        if self._actions is None or action in self._actions:
            return action
        return next((name for name in self._actions if name.lower() == action.lower()), None)
