"""Makes the environments of one tag, and keeps them from step to step."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium

from ragenv.config import EnvSettings
from ragenv.config.settings import GYM_ENV
from ragenv.core import TextEnv, declared
from ragenv.errors import Outage, UsageError
from ragenv.images import with_image_names
from ragenv.rollout.contract import checked_reset, read_observation
from ragenv.runtime.threads import in_callers_thread
from ragenv.splits import Split, using_split_version
from ragenv.user.code import current_user_code
from ragenv.user.environments import find_env
from ragenv.user.tracebacks import with_user_frames

Env = gymnasium.Env[Any, Any]


class EnvPool:
    def __init__(self, tag: str, settings: EnvSettings, split: Split) -> None:
        """Makes one environment at once, so that a bad setting is an error and not an outage."""
        self.settings = settings
        try:
            with using_split_version(settings.split_version):
                self._idle = [self._make_first(tag, split)]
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
            return self._make_env()

    def _make_first(self, tag: str, split: Split) -> Env:
        """Also settles how the others are made. One without text is put inside `ragenv/Gym-v0`."""
        maker = find_env(self.settings.id)
        adapter: Any = find_env(GYM_ENV).constructor  # This layer may not import it.
        if self.settings.id == GYM_ENV:  # gymnasium.make would keep max_episode_steps for itself.
            maker = maker._replace(make=adapter)
        options = maker.ragenvs_arguments(split)
        options |= current_user_code().with_objects(self.settings.options)
        self._make_env: Callable[[], Env] = functools.partial(maker.make, **options)
        self.takes_split = maker.takes("split")
        first: Env | None = adapter.made_if_textual(maker, options)
        if first is None:
            self._make_env = functools.partial(adapter, **{"split": split} | options, env=maker)
            first, self.takes_split = self._make_env(), True
        if isinstance(first.unwrapped, adapter):
            first.unwrapped.warn_if_cut_short(tag, self.settings.max_actions)
        return first
