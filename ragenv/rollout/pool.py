"""Makes the environments of one tag, and keeps them from step to step."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragenv.config import EnvSettings
from ragenv.core import TextEnv, declared
from ragenv.errors import Outage, UsageError
from ragenv.images import with_image_names
from ragenv.rollout.contract import checked_reset, read_observation
from ragenv.runtime.threads import in_callers_thread
from ragenv.splits import Split, using_split_version
from ragenv.user.code import NO_MODULE, current_user_code, custom_argument
from ragenv.user.imports import load_module, load_object
from ragenv.user.tracebacks import with_user_frames

Env = gymnasium.Env[Any, Any]


class EnvPool:
    def __init__(self, tag: str, settings: EnvSettings, split: Split) -> None:
        """Makes one environment at once, so that a bad setting is an error and not an outage."""
        self.settings = settings
        try:
            self._make_env, constructor = _find(settings.id)
            self.takes_split = "split" in inspect.signature(constructor).parameters
            self._options: dict[str, Any] = {"split": split} if self.takes_split else {}
            self._options |= custom_argument(constructor)
            self._options |= current_user_code().with_objects(settings.options)
            self._idle = [self._make()]
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise UsageError(with_user_frames(f"envs.{tag}: {error}", error)) from error
        self.has_been_observed = False
        """An observation in a wrong form is a usage error before this is set, and an outage after."""
        first = declared(self._idle[0])
        self.threaded = bool(first.blocking) if settings.threaded is None else settings.threaded
        self.is_slow = self.threaded or bool(first.is_slow)
        """Whether to try only a few tasks where many would be better. See `TextEnv.is_slow`."""
        self.has_splits = bool(first.has_splits)
        self.needs_vision = bool(first.needs_vision)
        self.task_count = first.task_count
        self.self_play_seats = first.self_play_seats

    def acquire(self) -> Env:
        try:
            return self._idle.pop()
        except IndexError:
            return self._make()

    def release(self, env: Env, reusable: bool = True) -> None:
        if reusable:
            self._idle.append(env)
            return
        with contextlib.suppress(Exception, SystemExit):  # Its episode reports the first failure.
            in_callers_thread(env.close)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[TextEnv]:
        """An environment to look at, without its wrappers. To play one, use a `Game`."""
        env = self.acquire()
        try:
            yield declared(env)
        finally:
            self.release(env)

    def prepare(self, seeds: Sequence[int]) -> None:
        in_callers_thread(self._prepare, seeds)

    def peek(self, seed: int) -> tuple[str | None, str]:
        """A task's id, if it has one, and its first observation. Both are empty if `reset` fails."""
        return in_callers_thread(self._peek, seed)

    def _prepare(self, seeds: Sequence[int]) -> None:
        # The episodes that an outage concerns will meet it again.
        with self.borrow() as env, contextlib.suppress(Outage):
            env.prepare(seeds)

    def _peek(self, seed: int) -> tuple[str | None, str]:
        env = self.acquire()
        try:
            observation, info = checked_reset(env.reset(seed=seed))
            declared(env).end_episode()
        except UsageError:
            raise
        except (Exception, SystemExit):  # The task's episode will report it.
            self.release(env, reusable=False)
            return None, ""
        self.release(env)
        task_id = None if info.get("task_id") is None else str(info["task_id"])
        try:
            return task_id, with_image_names(*read_observation(observation))
        except UsageError:  # The task's episode will report it.
            return task_id, ""

    def refuse_self_play(self) -> None:
        if self.self_play_seats > 1:
            raise UsageError("Only ragenv's own trainer does self-play. Choose another opponent.")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _make(self) -> Env:
        with using_split_version(self.settings.split_version):
            return self._make_env(**self._options)


def _find(env_id: str) -> tuple[Callable[..., Env], Callable[..., Any]]:
    """What makes the environment, and the constructor that this ends up calling.

    `env_id` is a registered id, `module:Id-v0` or `file.py:Id-v0`, or else the name of a class.
    """
    source, _, name = env_id.rpartition(":")
    is_object = env_id in current_user_code().objects or source == NO_MODULE
    if not is_object and (not source or _names_an_id(load_module(source), name)):
        name = _versioned(name)
        return functools.partial(gymnasium.make, name), _constructor(name)
    env_class = load_object(env_id)
    if not (isinstance(env_class, type) and issubclass(env_class, gymnasium.Env)):
        raise UsageError(
            f"{env_id} must be a class that derives from ragenv.TextEnv or gymnasium.Env. Pass the "
            "class and not an instance, and give its arguments as options.KEY."
        )
    return env_class, env_class


def _names_an_id(module: ModuleType, name: str) -> bool:
    """Whether `module:name` means a Gymnasium id. A class of that name in the module comes first.

    The version may be left out only for the module's own environment. Otherwise a missing class
    `Blackjack` would be taken for Gymnasium's `Blackjack-v1`.
    """
    if isinstance(getattr(module, name, None), type):
        return False
    if name in gymnasium.registry or not name.isidentifier():
        return True
    spec = gymnasium.registry.get(_versioned(name))
    entry_point = spec.entry_point if spec else ""
    home = entry_point if isinstance(entry_point, str) else entry_point.__module__
    return f"{home.partition(':')[0]}.".startswith(f"{module.__name__}.")


def _constructor(registered_id: str) -> Callable[..., Any]:
    entry_point = gymnasium.spec(registered_id).entry_point
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point or object


def _versioned(env_id: str) -> str:
    """The latest version of an id that is given without one."""
    versions = [name for name in gymnasium.registry if name.rpartition("-v")[0] == env_id]
    return env_id if env_id in gymnasium.registry or not versions else versions[-1]
