"""Brings the user's Python objects and `custom.*` settings to wherever they are needed.

Settings are plain data, so that they can be stored and compared. An object that is given as a
setting is therefore replaced by a name, under which it is found again while the call lasts.
"""

import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from ragenv.errors import UsageError, printable, suggest

logger = logging.getLogger(__name__)

NO_MODULE = "<object>"
"""Stands for the module in the name of an object that cannot be imported."""

_KEYS_THAT_IMPORT = {
    "env", "id", "tools", "reward_function", "function", "agent", "estimator", "rank", "policy",
    "opponent", "fixed_opponent", "user", "state", "success",
}  # fmt: skip


class MissingSetting(UsageError, KeyError, AttributeError):
    """It is also the error that `dict.get` and `getattr` expect, so their defaults work."""


class Custom(Mapping[str, Any]):
    """The user's own settings. `custom.scale` is read as `custom.scale` or `custom["scale"]`."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "custom") -> None:
        self._prefix = prefix
        self._unread = set(values)
        self._values = {
            key: Custom(value, f"{prefix}.{key}") if isinstance(value, dict) else value
            for key, value in values.items()
        }

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise MissingSetting(
                f"{self._prefix}.{key} is not set. {suggest(str(key), self._values)}"
            )
        self._unread.discard(key)
        return self._values[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):  # Copying and pickling ask for such names before `__init__`.
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        if not key.startswith("_"):
            raise UsageError(f"{self._prefix}.{key} cannot be changed: settings are read-only.")
        super().__setattr__(key, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Custom({self._values!r})"

    def _unread_keys(self) -> Iterator[str]:
        for key, value in self._values.items():
            if key in self._unread:
                yield f"{self._prefix}.{key}"
            elif isinstance(value, Custom):
                yield from value._unread_keys()


class UserCode:
    """The objects and the `custom.*` settings of one training run, evaluation or command."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.custom = Custom({})
        self.sources: dict[Path, bytes] = {}
        """Each `file.py` as it was when this call first read it. Later edits wait for the next call."""
        self.warned_of: set[str] = set()

    @contextlib.contextmanager
    def active(self) -> Iterator[Self]:
        """Make this what `current_user_code` returns."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def as_data(self, value: Any, key: str = "") -> Any:
        """The setting `key` as plain data, with a name in place of each object."""
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return {name: self.as_data(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_data(item, key) for item in value]
        if value is None or isinstance(value, str | int | float):
            return value
        return self._name(value, key.strip(".").split("."))

    def with_objects(self, value: Any) -> Any:
        """The reverse of `as_data`: each object's name is replaced by the object."""
        if isinstance(value, dict):
            return {key: self.with_objects(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.with_objects(item) for item in value]
        if not isinstance(value, str):
            return value
        if value.startswith(f"{NO_MODULE}:") and value not in self.objects:
            raise missing_object(value)
        return self.objects.get(value, value)

    def set_custom(self, values: dict[str, Any]) -> None:
        self.custom = Custom(self.with_objects(values))

    def unread_custom(self) -> list[str]:
        return list(self.custom._unread_keys())

    def _name(self, thing: Any, path: list[str]) -> str:
        """A name such as `my_module:MyEnv` or `<object>:lambda@loss.policy`.

        The same call gives the same names, which lets such a run resume. The setting's key is in
        the name, so that a later call cannot take one lambda for another.
        """
        own_name = getattr(thing, "__name__", type(thing).__name__).strip("<>")
        module = getattr(thing, "__module__", "")
        is_importable = getattr(sys.modules.get(module), own_name, None) is thing
        if is_importable and path[-1] in _KEYS_THAT_IMPORT:
            first_choice = f"{module}:{own_name}"
        elif path[-1] in ("env", "id"):  # An environment's name becomes its tag.
            first_choice = f"{NO_MODULE}:{own_name}"
        else:
            first_choice = f"{NO_MODULE}:{own_name}@{'.'.join(path[-2:])}"
        name, copies = first_choice, 1
        while self.objects.setdefault(name, thing) is not thing:
            copies += 1
            name = f"{first_choice}_{copies}"
        return name


_OUTSIDE_ANY_CALL = UserCode()
_current: ContextVar[UserCode] = ContextVar("user_code", default=_OUTSIDE_ANY_CALL)


def current_user_code() -> UserCode:
    return _current.get()


def custom_argument(function: Callable[..., Any]) -> dict[str, Custom]:
    """The keyword argument that hands `function` the `custom.*` settings, if it asks for them.

    It asks with a parameter named `custom`. If that has a default and nothing is set, it stays.
    """
    parameter = inspect.signature(function).parameters.get("custom")
    custom = current_user_code().custom
    if parameter is None or (not custom and parameter.default is not parameter.empty):
        return {}
    return {"custom": custom}


def warn_once(warning: str, detail: str = "") -> None:
    """Give a warning once in a run or an evaluation. Only its first `detail` is shown."""
    if warning not in (given := current_user_code().warned_of):
        given.add(warning)
        logger.warning("%s", printable(f"{warning} {detail}".rstrip()))


def missing_object(name: str) -> UsageError:
    return UsageError(
        f"{name} was given to ragenv as a Python object, which this call does not have. Pass the "
        "object again, or put it in a file and name it as file.py:name."
    )
