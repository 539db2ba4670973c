"""Finds the function that a setting names: a built-in one, or the user's own."""

import inspect
from collections.abc import Callable
from typing import Any

from ragenv.errors import UsageError, suggest
from ragenv.user.code import custom_argument
from ragenv.user.imports import load_object


class Registry:
    """The choices for one setting. Each is called with a record of data, and its settings."""

    def __init__(self, setting: str, record: str, *built_in: Callable[..., Any]) -> None:
        self._setting = setting
        self._record = record
        self.built_in = {function.__name__: function for function in built_in}

    def find(self, name: str) -> Callable[..., Any]:
        if name in self.built_in:
            return self.built_in[name]
        if ":" not in name and "." not in name:
            raise UsageError(
                f"Unknown {self._setting} '{name}'. {suggest(name, self.built_in)} Your own is "
                "module:name or file.py:name."
            )
        function: Callable[..., Any] = load_object(name)
        try:
            inspect.signature(function).bind(None, None, **custom_argument(function))
        except TypeError as error:
            raise UsageError(
                f"{self._setting}={name} must be a function of ({self._record}, settings), or of "
                f"({self._record}, settings, custom): {error}."
            ) from None
        return function

    def call(self, name: str, record: Any, settings: Any) -> Any:
        function = self.find(name)
        return function(record, settings, **custom_argument(function))
