"""Finds an environment by its Gymnasium id, or by the name of a class or a function."""

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ragenv.errors import UsageError, require
from ragenv.user.code import NO_MODULE, current_user_code, custom_argument
from ragenv.user.imports import load_module, load_object

MINIGRID_PREFIXES = ("MiniGrid-", "BabyAI-")
"""How the ids start that the package minigrid registers."""


class Maker(NamedTuple):
    name: str
    make: Callable[..., gymnasium.Env[Any, Any]]
    constructor: Callable[..., Any]
    """The class or the function that `make` ends up calling."""

    def takes(self, parameter: str) -> bool:
        return parameter in inspect.signature(self.constructor).parameters

    @property
    def takes_any_keyword(self) -> bool:
        parameters = inspect.signature(self.constructor).parameters.values()
        return any(each.kind is each.VAR_KEYWORD for each in parameters)

    def ragenvs_arguments(self, split: str) -> dict[str, Any]:
        """`split` and `custom`, as far as the constructor asks for them."""
        return ({"split": split} if self.takes("split") else {}) | custom_argument(self.constructor)


def find_env(env_id: str) -> Maker:
    """`env_id` is a registered id, `module:Id-v0` or `file.py:Id-v0`, or names a class or a function."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # Or importing it prints a greeting.
    source, _, name = env_id.rpartition(":")
    is_object = env_id in current_user_code().objects or source == NO_MODULE
    if is_object or (source and not _names_an_id(load_module(source), name)):
        return maker_of(env_id, load_object(env_id))
    if name.startswith(MINIGRID_PREFIXES) and name not in gymnasium.registry:
        require("minigrid", "babyai")
    name = _versioned(name)
    return Maker(env_id, functools.partial(gymnasium.make, name), _constructor(name))


def maker_of(name: str, constructor: object) -> Maker:
    """The maker for an environment's class, or for a function that returns an environment."""
    is_other_class = isinstance(constructor, type) and not issubclass(constructor, gymnasium.Env)
    if is_other_class or not callable(constructor):
        raise UsageError(
            f"{name} must be a class that derives from ragenv.TextEnv or gymnasium.Env, or a "
            "function that makes one. Pass that and not an instance, and give its arguments as "
            "options.KEY."
        )

    def make(**arguments: Any) -> gymnasium.Env[Any, Any]:
        if not isinstance(env := constructor(**arguments), gymnasium.Env):
            raise UsageError(f"{name} must return a gymnasium.Env, not {type(env).__name__}.")
        return env

    return Maker(name, make, constructor)


def _names_an_id(module: ModuleType, name: str) -> bool:
    """Whether `module:name` means a Gymnasium id. A class of that name in the module comes first.

    The version may be left out only for the module's own environment. Otherwise a missing class
    `Blackjack` would be taken for Gymnasium's `Blackjack-v1`.
    """
    found = getattr(module, name, None)
    if isinstance(found, type) or (callable(found) and _versioned(name) not in gymnasium.registry):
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
