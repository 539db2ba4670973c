"""An episode of tool calls that ends with one answer."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from ragenv.envs.base import Step, TaskEnv
from ragenv.errors import UsageError
from ragenv.imports import load_object
from ragenv.reasoning import END_THINK, after_reasoning
from ragenv.sandbox import SandboxSettings
from ragenv.splits import Split
from ragenv.tasks.problems import Columns, Problem, problems
from ragenv.tasks.sources import Files, Generated, from_files
from ragenv.tasks.tables import read_table
from ragenv.tools.calls import is_call, read_call
from ragenv.tools.loading import load_tools
from ragenv.tools.protocol import CallError, finish
from ragenv.tools.remote import ToolServerSettings
from ragenv.tools.toolbox import Toolbox, check_switches
from ragenv.user_code import custom_argument
from ragenv.validation import Settings

_Penalty = Annotated[float, Field(le=0)]
_Entries = Annotated[
    tuple[Any, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)
]


class Penalties(Settings):
    think_format: _Penalty = 0.0
    """The penalty if the final reply does not close its reasoning exactly once."""
    answer_format: _Penalty = 0.0
    """The penalty if the final reply has no answer in the form that was asked for."""
    invalid_action: _Penalty = 0.0
    """The penalty if any tool call was malformed. It is charged once per episode."""
    no_tool_use: _Penalty = 0.0
    """The penalty if the episode called no tool."""
    execution_error: _Penalty = 0.0
    """The penalty if any tool call failed. It is charged once per episode."""


class ToolOptions(Settings):
    dataset: Files | None = None
    """The problems to play in place of generated ones: one dataset, or one for each split."""
    columns: Columns = Columns()
    max_rows: PositiveInt | None = None
    """Use only this many rows, from the top of each dataset."""
    tools: _Entries | None = None
    """The tools to offer, as built-in names, import paths or YAML files. By default the environment
    offers its own tool."""
    tool_server: ToolServerSettings | None = None
    sandbox: SandboxSettings = SandboxSettings()
    wrong_reward: float = Field(default=0.0, lt=1)
    """The reward for a wrong answer, unless `reward_function` grades it. A right answer earns 1."""
    penalties: Penalties = Penalties()
    reward_function: str | Callable[..., Any] | None = None
    """A function with verl's signature that grades the answer, or its name as `file.py:name`."""
    max_steps: PositiveInt = 100
    """How many steps an episode may take before it is truncated."""

    @model_validator(mode="after")
    def _all_have_effect(self) -> Self:
        if not self.dataset:
            self.refuse_unused({"columns", "max_rows"}, "dataset")
        return self


class Grade(NamedTuple):
    share: float
    """1 for a right answer, 0 for a wrong one, or the share of tests passed."""
    well_formed: bool


class ToolEnv(TaskEnv[Problem]):
    """An action is a tool call in JSON, or else the final answer."""

    def __init__(
        self,
        split: Split | None,
        render_mode: str | None,
        options: ToolOptions,
        own_tool: str,
        needs: str,
        generate: Callable[[Random], Iterator[Problem]],
    ) -> None:
        super().__init__(split, render_mode)
        self._tool_options = options
        entries = (own_tool,) if options.tools is None else options.tools
        self._tools = load_tools(entries, options.sandbox, options.tool_server)
        self.tools = [tool.schema for tool in self._tools]
        self.blocking = any(tool.blocking for tool in self._tools)
        self._reward_function = None
        if options.reward_function:
            self._reward_function = _load_reward_function(options.reward_function)
        self._toolbox: Toolbox | None = None
        if options.dataset:
            self.tasks = from_files(
                options.dataset,
                split,
                lambda name: self._read(name, None if self._reward_function else needs),
            )
        else:
            self.tasks = Generated(generate, split, "at this difficulty. Raise it.")

    def grade(self, reply: str) -> Grade:
        """`reply` is the final one, without its reasoning."""
        raise NotImplementedError

    def begin(self, task: Problem) -> str:
        self.end_episode()
        self._toolbox = Toolbox(self._tools, task.tools_kwargs, task.answer)
        self.tools = [tool.schema for tool in self._toolbox.tools.values()]
        self.messages = task.messages
        self.calls: list[tuple[str, dict[str, Any]]] = []
        self._steps, self._won = 0, False
        self._faults: set[str] = set()
        return task.question

    def step(self, action: str) -> Step:
        task, action = self.task, str(action)
        if self._toolbox is None:
            return self.show("The episode is over."), 0.0, True, False, {"success": self._won}
        self._steps += 1
        if not is_call(action):
            return self._answer(task, action)
        info = {"success": False, "valid": True, "effective": True}
        try:
            name, arguments = read_call(action)
            result = self._toolbox.call(name, arguments)
            text, reward = result.text, result.reward
            info["effective"] = not result.failed
            if not arguments or any(value != "" for value in arguments.values()):
                self.calls.append((name, arguments))
                if result.failed:
                    reward += self._charge("execution_error")
        except CallError as error:
            text, reward = f"error: {error}", self._charge("invalid_action")
            info["valid"] = info["effective"] = False
        if truncated := self._steps >= self._tool_options.max_steps:
            self.end_episode()
        return self.show(text), reward, False, truncated, info

    def offers(self, tool: str) -> bool:
        return self._toolbox is not None and tool in self._toolbox.tools

    def end_episode(self) -> None:
        toolbox, self._toolbox = self._toolbox, None
        if toolbox is not None:
            toolbox.close()

    def close(self) -> None:
        self.end_episode()

    def _charge(self, fault: str) -> float:
        """A penalty is paid at once, so that it counts however the episode ends, and only once."""
        cost = 0.0 if fault in self._faults else getattr(self._tool_options.penalties, fault)
        self._faults.add(fault)
        return cost

    def _read(self, name: str, needs: str | None) -> Sequence[Problem]:
        columns = self._tool_options.columns
        found = problems(
            read_table(name, columns.names()), columns, needs, self._tool_options.max_rows
        )
        known = {tool.name: tool for tool in self._tools}
        for problem in found.switching:
            try:
                check_switches(known, problem.tools_kwargs or {})
            except UsageError as error:
                raise UsageError(f"{problem.place}: {error}") from None
        return found.all

    def _answer(self, task: Problem, reply: str) -> Step:
        self.end_episode()
        metrics: dict[str, float] = {}
        if self._reward_function:
            reward, self._won, metrics = _call_reward_function(self._reward_function, task, reply)
            well_formed = True
        else:
            share, well_formed = self.grade(after_reasoning(reply))
            reward, self._won = share or self._tool_options.wrong_reward, share == 1
        faults = {
            "think_format": reply.count(END_THINK) != 1,
            "answer_format": not well_formed,
            "no_tool_use": not self.calls,
        }
        reward += math.fsum(self._charge(fault) for fault, made in faults.items() if made)
        metrics["execution_error"] = float("execution_error" in self._faults)
        info = {"success": self._won, "valid": well_formed, "effective": True, "metrics": metrics}
        return self.show("Right." if self._won else "Wrong."), reward, True, False, info


def _load_reward_function(given: str | Callable[..., Any]) -> Callable[..., Any]:
    function: Callable[..., Any] = load_object(given) if isinstance(given, str) else given
    keywords = ("data_source", "solution_str", "ground_truth", "extra_info")
    try:
        custom = custom_argument(function)
        inspect.signature(function).bind(**dict.fromkeys(keywords), **custom)
    except TypeError as error:
        name = getattr(given, "__name__", given)
        raise UsageError(f"{name} must take {', '.join(keywords)}: {error}.") from None
    return functools.partial(function, **custom)


def _call_reward_function(
    function: Callable[..., Any], task: Problem, reply: str
) -> tuple[float, bool, dict[str, float]]:
    result = finish(
        function(
            data_source=task.data_source,
            solution_str=reply,
            ground_truth=task.answer if task.ground_truth is None else task.ground_truth,
            extra_info=dict(task.extra_info),
        )
    )
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    try:
        score = float(fields.pop("score"))
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"reward_function must return a number or a dict with 'score', not {result!r}."
        ) from None
    numbers = {
        key: float(value)
        for key, value in fields.items()
        if isinstance(value, int | float | np.number | np.bool_)
    }
    won = numbers["acc"] >= 1 if "acc" in numbers else score > 0
    return score, won, numbers
