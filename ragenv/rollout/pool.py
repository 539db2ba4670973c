"""Makes the environments of one tag, and keeps them from step to step."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragenv.config import EnvSettings
from ragenv.errors import Outage, UsageError
from ragenv.imports import load_module
from ragenv.splits import Split

Env = gymnasium.Env[Any, Any]


class EnvPool:
    def __init__(self, tag: str, settings: EnvSettings, split: Split) -> None:
        """Makes one environment at once, so that a bad setting is an error and not an outage."""
        self.settings = settings
        module, _, self._id = settings.id.rpartition(":")
        try:
            if module:
                load_module(module)
            self._id = _versioned(self._id)
            self.takes_split = _takes_split(self._id)
            self._options: dict[str, Any] = {"split": split} if self.takes_split else {}
            self._options |= settings.options
            self._idle = [self._make()]
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise UsageError(f"envs.{tag}: {error}") from error
        first = self._idle[0].unwrapped
        blocking = bool(getattr(first, "blocking", False))
        self.threaded = blocking if settings.threaded is None else settings.threaded
        self.has_splits = bool(getattr(first, "has_splits", True))
        self.task_count: int | None = getattr(first, "task_count", None)

    def acquire(self) -> Env:
        try:
            return self._idle.pop()
        except IndexError:
            return self._make()

    def release(self, env: Env, reusable: bool = True) -> None:
        if reusable:
            self._idle.append(env)
            return
        with contextlib.suppress(Exception):  # Its episode reports the first failure.
            env.close()

    def prepare(self, seeds: Sequence[int]) -> None:
        env = self.acquire()
        with contextlib.suppress(Outage):  # The episodes that it concerns will meet it again.
            getattr(env.unwrapped, "prepare", len)(seeds)
        self.release(env)

    def peek(self, seed: int) -> tuple[str | None, str]:
        """A task's name, if it has one, and its first observation. Its episode reports a failure."""
        env = self.acquire()
        try:
            observation, info = env.reset(seed=seed)
        except UsageError:
            raise
        except Exception:
            self.release(env, reusable=False)
            return None, ""
        self.release(env)
        return None if info.get("task_id") is None else str(info["task_id"]), str(observation)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _make(self) -> Env:
        return gymnasium.make(self._id, **self._options)


def _versioned(env_id: str) -> str:
    versions = [name for name in gymnasium.registry if name.rpartition("-v")[0] == env_id]
    return env_id if env_id in gymnasium.registry or not versions else versions[-1]


def _takes_split(env_id: str) -> bool:
    entry_point = gymnasium.spec(env_id).entry_point
    creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    return creator is not None and "split" in inspect.signature(creator).parameters
