"""The tools of one episode. Whatever the model gets wrong comes back as a specific message."""

import logging
import math
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

from ragenv.chat.calls import CallError
from ragenv.errors import Outage, UsageError, suggest
from ragenv.images import BadImageSize
from ragenv.tools.arguments import checked_arguments
from ragenv.tools.protocol import Tool, ToolResult, as_result, without_images
from ragenv.user.code import custom_argument, warn_once

logger = logging.getLogger(__name__)

_PHASES = ("create_kwargs", "execute_kwargs", "release_kwargs", "calc_reward_kwargs")


class Toolbox:
    """`tools_kwargs` is a dataset row's: only the tools that it names are on. None is all.

    `state` is what the tools share. By default it is a new, empty dict. Unless the caller
    `shows_images`, a note takes the place of each image in a result.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        tools_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        answer: str | None = None,
        state: Any = None,
        shows_images: bool = False,
    ) -> None:
        self._shows_images = shows_images
        shared = {"state": {} if state is None else state}
        known = {tool.name: tool for tool in tools}
        self._kwargs = dict.fromkeys(known, {}) if tools_kwargs is None else tools_kwargs  # noqa: RUF024
        check_switches(known, self._kwargs)
        self.tools = {name: tool for name, tool in known.items() if name in self._kwargs}
        self._states: dict[str, Any] = {}
        try:
            for name, tool in self.tools.items():
                bare = {k: v for k, v in self._kwargs[name].items() if k not in _PHASES}
                truth = {"ground_truth": answer} if tool.sees_answer and answer else {}
                keywords = custom_argument(tool.create) | truth | bare | self._given(name, "create")
                self._states[name] = tool.create(**keywords | (shared if tool.sees_state else {}))
        except BaseException:
            self.close()
            raise

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Raises `CallError` if the call cannot be made."""
        if name not in self.tools:
            tools = ", ".join(self.tools) or "none"
            raise CallError(f"there is no tool '{name[:80]}'; the tools are: {tools}")
        tool = self.tools[name]
        arguments = checked_arguments(tool, arguments)
        try:
            given = self._given(name, "execute")
            result = as_result(tool.execute(self._states[name], arguments, **given))
        except BadImageSize as error:  # The model may have asked for an empty crop.
            return ToolResult(f"error: {error}", failed=True)
        except (Outage, UsageError, CallError):
            raise
        except Exception as error:  # The model chose the arguments, so this is its to learn from.
            if isinstance(error, sqlite3.ProgrammingError) and "same thread" in str(error):
                raise UsageError(
                    f"The tool {name} runs in another thread than the one that opened its database. "
                    "Give sqlite3.connect the argument check_same_thread=False."
                ) from error
            return ToolResult(f"error: {type(error).__name__}: {error}", failed=True)
        if not math.isfinite(result.reward):
            raise Outage(f"The tool {name} gave the reward {result.reward}.")
        if result.images and not self._shows_images:
            warn_once(f"The tool {name} returned an image where only text can be passed on.")
            return without_images(result)
        return result

    def close(self) -> None:
        while self._states:
            name, state = self._states.popitem()
            try:
                self.tools[name].release(state, **self._given(name, "release"))
            except Exception as error:  # The episode has been played, and its result stands.
                logger.warning("The tool %s could not be released: %s", name, error)

    def _given(self, name: str, phase: str) -> dict[str, Any]:
        return dict(self._kwargs[name].get(f"{phase}_kwargs") or {})


def check_switches(known: Mapping[str, Tool], tools_kwargs: Mapping[str, Any]) -> None:
    for name, kwargs in tools_kwargs.items():
        if name not in known:
            raise UsageError(
                f"tools_kwargs names '{name}', which is not in tools. {suggest(name, known)}"
            )
        if not isinstance(kwargs, Mapping):
            raise UsageError(f"tools_kwargs.{name} must be an object.")
