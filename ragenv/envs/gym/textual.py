"""Tells an environment that is played as it is from one that needs `ragenv/Gym-v0`."""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
from gymnasium import spaces

from ragenv.config.settings import GYM_ENV
from ragenv.core import TextEnv
from ragenv.envs.gym.inner import UnknownArgument, made
from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import UsageError
from ragenv.rollout.contract import checked_reset, read_observation
from ragenv.user.code import warn_once
from ragenv.user.environments import Maker


def made_if_textual(
    maker: Maker, options: Mapping[str, Any], gym_options: Collection[str]
) -> gymnasium.Env[Any, Any] | None:
    """A new environment, if it takes or gives text.

    Only a made one can tell. Making it may be costly, so it is kept if it got all its `options`.
    """
    if isinstance(maker.constructor, type) and issubclass(maker.constructor, TextEnv):
        return maker.make(**options)
    left_out = {key for key in options if key in gym_options and not maker.takes(key)}
    try:
        env = made(maker, {key: options[key] for key in options if key not in left_out})
    except Exception as error:
        if isinstance(error, UnknownArgument) or not (left_out and maker.takes_any_keyword):
            raise
        return maker.make(**options)  # It may need one of those that were left out.
    is_textual = _is_textual(maker.name, env)
    if is_textual and not left_out:
        return env
    env.close()
    return maker.make(**options) if is_textual else None


def _is_textual(name: str, env: gymnasium.Env[Any, Any]) -> bool:
    actions = getattr(env, "action_space", None)
    if isinstance(actions, spaces.Text | None) or isinstance(env.unwrapped, TextEnv):
        return True
    gives_text = _gives_text(env)
    if gives_text and isinstance(actions, spaces.Discrete) and actions.n > 1:
        warn_once(
            f"{name} gives text, so it is sent text, although its actions are {actions}. If it takes "
            f"numbers, play {GYM_ENV} with options.env={name}. If it takes text, set its "
            "action_space to ragenv.TextSpace()."
        )
    return gives_text


def _gives_text(env: gymnasium.Env[Any, Any]) -> bool:
    """Any space but one of text may be a mere placeholder, so then it goes by what `reset` returns."""
    space = getattr(env, "observation_space", None)
    if isinstance(space, spaces.Text):
        return True
    try:
        with OwnGlobals(0).in_place():
            observation, _ = checked_reset(env.reset(seed=0))
    except Exception:  # The episodes will report that.
        return space is None
    try:
        read_observation(observation)
    except UsageError:
        return False
    return True
