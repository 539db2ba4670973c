"""Makes the environments of one tag, and keeps them from step to step."""

import contextlib
import importlib
import inspect
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragenv.config import EnvSettings
from ragenv.errors import UsageError
from ragenv.splits import Split

Env = gymnasium.Env[Any, Any]


class EnvPool:
    def __init__(self, tag: str, settings: EnvSettings, split: Split) -> None:
        """Makes one environment at once, so that a bad setting is an error and not an outage."""
        self._id = settings.id
        try:
            offered = {"split": split} if _takes_split(settings.id) else {}
            self._options: dict[str, Any] = {**offered, **settings.options}
            self._idle = [self._make()]
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise UsageError(f"envs.{tag}: {error}") from error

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

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _make(self) -> Env:
        return gymnasium.make(self._id, **self._options)


def _takes_split(env_id: str) -> bool:
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    entry_point = gymnasium.spec(name).entry_point
    creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    return creator is not None and "split" in inspect.signature(creator).parameters
