"""An episode of tool calls that ends with one answer."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PositiveInt

from ragenv.chat.calls import CallError, is_call, read_call, without_answer_mark
from ragenv.chat.message import Message
from ragenv.chat.reasoning import END_THINK, after_reasoning
from ragenv.config.validation import Needs, Settings, Unless
from ragenv.core import Observation, StepResult
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.envs.reward_functions import (
    BUILT_IN,
    RewardFunction,
    Score,
    Transcript,
    WeightedReward,
    weighted_sum,
)
from ragenv.errors import UsageError
from ragenv.images import Image
from ragenv.sandbox import SandboxSettings
from ragenv.spaces import TextOrImages
from ragenv.splits import Split, split_version
from ragenv.tasks.answers import final_answer
from ragenv.tasks.columns import Columns
from ragenv.tasks.grader import Grader
from ragenv.tasks.image_marks import bare_words
from ragenv.tasks.problems import Problem, Problems, problems
from ragenv.tasks.tables import Table, read_table
from ragenv.tasks.task_sets import Files, Generated, from_files, paths_as_text
from ragenv.tools.loading import load_tools
from ragenv.tools.remote import ToolServerSettings
from ragenv.tools.state import StateMaker, close_state
from ragenv.tools.toolbox import Toolbox, check_switches
from ragenv.user.metrics import Means, numbers_in

_SLOW_PIXELS = 1 << 20
"""A task is slow to start if its images have more pixels than this, all of which are decoded."""

_Penalty = Annotated[float, Field(le=0)]
ToolEntries = Annotated[
    tuple[Any, ...],
    BeforeValidator(lambda given: (given,) if isinstance(given, str | Mapping) else given),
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


class ToolOptions(EnvOptions):
    dataset: Files | None = None
    """The problems to play in place of generated ones: one dataset, or one for each split."""
    columns: Annotated[Columns, Needs("dataset")] = Columns()
    max_rows: Annotated[PositiveInt | None, Needs("dataset")] = None
    """Use only this many rows, from the top of each dataset."""
    image_folder: Annotated[str | None, BeforeValidator(paths_as_text), Needs("dataset")] = None
    """A folder that holds the dataset's images. Without it, they must lie in the dataset's own folder."""
    tools: ToolEntries | None = None
    """The tools to offer, as built-in names, import paths, YAML files, `{mcp: ...}` or
    `{search: ...}`. By default the environment offers its own tool, if it has one."""
    state: str | Callable[..., Any] | None = None
    """A function of the row, or its name as `file.py:name`, that makes the state which an episode's
    tools share and its reward function reads. By default the state is an empty dict."""
    tool_server: ToolServerSettings | None = None
    sandbox: SandboxSettings = SandboxSettings()
    wrong_reward: float = Field(default=0.0, lt=1)
    """The reward for a wrong answer, unless `reward_function` grades it. A right answer earns 1."""
    penalties: Penalties = Penalties()
    reward_function: Annotated[str | Callable[..., Any] | None, Unless("rewards")] = None
    """A function with verl's signature that grades the answer, or its name as `file.py:name`. It is
    short for `rewards` with one entry."""
    rewards: dict[str, WeightedReward] = Field(default_factory=dict)
    max_steps: PositiveInt = 100
    """How many steps an episode may take before it is truncated."""

    @property
    def all_rewards(self) -> dict[str, WeightedReward]:
        """The rewards that are added up. Without `rewards` there is only one, and it has no name."""
        return self.rewards or {"": WeightedReward(function=self.reward_function or BUILT_IN)}

    @property
    def grades_by_itself(self) -> bool:
        """Whether the environment's own grading is the reward, or a part of it."""
        return any(each.function == BUILT_IN for each in self.all_rewards.values())


class Grade(NamedTuple):
    share: float
    """1 for a right answer, 0 for a wrong one, or the share of tests passed."""
    well_formed: bool


class ToolEnv(TaskEnv[Problem]):
    """The base of QA, Calculator and CodeSandbox. An action is a tool call in JSON, or the answer."""

    asks_for_a_marked_answer = True
    """Whether the instructions ask for a box. If not, a reply without one is the answer as a whole."""

    def set_up_problems(
        self,
        options: ToolOptions,
        split: Split | None,
        own_tools: tuple[str, ...],
        needs: str | None,
        generate: Callable[[Random], Iterator[Problem]] | None,
        mathematics: bool = False,
    ) -> None:
        """`own_tools` are offered by default. `needs` is what a dataset's rows must have for grading:
        `answer`, `tests` or nothing. `generate` makes the problems if there is no dataset."""
        self._tool_options = options
        self.max_steps = options.max_steps
        entries = own_tools if options.tools is None else options.tools
        self._tools = load_tools(entries, options.sandbox, options.tool_server)
        self.tools = [tool.schema for tool in self._tools]
        self.blocking = any(tool.blocking for tool in self._tools)
        self._new_state = StateMaker(options.state)
        self._state: Any = None
        self._grader = Grader(options.sandbox.isolation, mathematics and options.grades_by_itself)
        self._functions = {
            name: RewardFunction(each.function)
            for name, each in options.all_rewards.items()
            if each.function != BUILT_IN
        }
        self._toolbox: Toolbox | None = None
        if options.dataset:
            needs = needs if options.grades_by_itself else None
            self.tasks = from_files(options.dataset, split, lambda name: self._read(name, needs))
        elif generate:
            self.tasks = Generated(generate, split, "at this difficulty. Raise it.")
        else:
            raise UsageError("This environment needs its questions: give --dataset FILE.")
        self.needs_vision = self.needs_vision or any(tool.returns_images for tool in self._tools)
        if self.needs_vision:
            self.observation_space = TextOrImages()

    def grade(self, reply: str) -> Grade:
        """Grade the final reply, which comes without its reasoning."""
        answer = final_answer(reply)
        if answer is None and not self.asks_for_a_marked_answer:
            answer = reply.strip()
        if not answer:
            return Grade(0.0, well_formed=False)
        task = self.task
        question = bare_words(task.question, task.images)
        right = self._grader.accepts(answer, task.accepted, task.wrong_choices, question)
        return Grade(float(right), well_formed=True)

    def begin(self, task: Problem) -> Observation:
        self.end_episode()
        # Held for the whole episode, so that each image is decoded and kept in memory only once.
        self._images = images = [file.decode() for file in task.image_files]
        self._state = self._new_state(task)
        self._toolbox = Toolbox(
            self._tools, task.tools_kwargs, task.answer, self._state, shows_images=True
        )
        self.tools = [tool.schema for tool in self._toolbox.tools.values()]
        self.messages = opening = task.opening(self.instructions)
        if opening and images:
            self.messages = list(map(_with_parts, task.with_images(opening)))
        self.reference_answer = " or ".join(task.accepted)
        self._transcript = Transcript(task)
        self._tool_metrics = Means()
        self.calls: list[tuple[str, dict[str, Any]]] = []
        self._faults: set[str] = set()
        return _observation(bare_words(task.question, task.images), images)

    def play(self, action: str) -> StepResult:
        if self.only_answers or not is_call(action):
            return self._answer(without_answer_mark(action))
        assert self._toolbox is not None
        info: dict[str, Any] = {"success": False, "valid": True, "effective": True}
        images: Sequence[Image] = ()
        try:
            name, arguments = read_call(action)
            result = self._toolbox.call(name, arguments)
            text, images, reward = result.text, result.images, result.reward
            info["effective"] = not result.failed
            for metric, value in numbers_in(result.metrics).items():
                self._tool_metrics.add(f"{name}/{metric}", value)
                info["metrics"] = self._tool_metrics.result()
            if not arguments or any(value != "" for value in arguments.values()):
                self.calls.append((name, arguments))
                if result.failed:
                    reward += self._charge("execution_error")
        except CallError as error:
            text, reward = f"error: {error}", self._charge("invalid_action")
            info["valid"] = info["effective"] = False
        self._transcript.add_call(action, text, images)
        return _observation(text, images), reward, False, False, info

    def note_reply(self, text: str) -> None:
        self._transcript.add_reply(text)

    def offers(self, tool: str) -> bool:
        return self._toolbox is not None and tool in self._toolbox.tools

    def end_episode(self) -> None:
        self.is_over = True
        toolbox, self._toolbox = self._toolbox, None
        state, self._state = self._state, None
        if toolbox is not None:
            toolbox.close()
        close_state(state)

    def close(self) -> None:
        self.end_episode()

    def _charge(self, fault: str) -> float:
        """The penalty for a fault, the first time that it is made in an episode. After that, 0."""
        cost = 0.0 if fault in self._faults else getattr(self._tool_options.penalties, fault)
        self._faults.add(fault)
        return cost

    def _read(self, name: str, needs: str | None) -> Sequence[Problem]:
        found = self._problems_in(read_table(name, self._tool_options.columns.names()), needs)
        known = {tool.name: tool for tool in self._tools}
        for problem in found.one_per_tool_set:
            try:
                check_switches(known, problem.tools_kwargs or {})
            except UsageError as error:
                raise UsageError(f"{problem.place}: {error}") from None
        if found.mean_pixels:
            self.needs_vision = True
            self.is_slow = self.is_slow or found.mean_pixels > _SLOW_PIXELS
        return found.all

    def _problems_in(self, table: Table, needs: str | None) -> Problems:
        options = self._tool_options
        if options.columns.scenario:
            raise UsageError("columns.scenario has no effect without a simulated user.")
        version, folder = split_version(), options.image_folder
        return problems(table, options.columns, needs, options.max_rows, version, folder)

    def _answer(self, reply: str) -> StepResult:
        """Play a reply that is no call."""
        self._transcript.add_answer(reply)
        return self._finish(reply)

    def _finish(self, reply: str) -> StepResult:
        """Grade the episode, and only then release its tools and its state."""
        try:
            (reward, won, parts), well_formed = self._score(reply)
        finally:
            self.end_episode()
        faults = {
            "think_format": reply.count(END_THINK) != 1,
            "answer_format": not well_formed,
            "no_tool_use": not self.calls,
        }
        reward += math.fsum(self._charge(fault) for fault, made in faults.items() if made)
        metrics = self._tool_metrics.result() | parts
        if self._tools:
            metrics["execution_error"] = float("execution_error" in self._faults)
        info = {"success": won, "valid": well_formed, "effective": True, "metrics": metrics}
        return "Right." if won else "Wrong.", reward, True, False, info

    def _score(self, reply: str) -> tuple[Score, bool]:
        """The final reply's score, and whether it was in the form that was asked for."""
        options = self._tool_options
        episode = (self.task, reply, self._transcript, self._state)
        share, well_formed = 0.0, True
        if options.grades_by_itself:
            share, well_formed = self.grade(after_reasoning(reply))
        own = Score(share or options.wrong_reward, share == 1, {})
        weights = {name: each.weight for name, each in options.all_rewards.items()}
        scores = {
            name: self._functions[name](*episode) if name in self._functions else own
            for name in weights
        }
        return weighted_sum(scores, weights), well_formed


def _observation(text: str, images: Sequence[Image]) -> Observation:
    return {"text": text, "image": [image.pixels for image in images]} if images else text


def _with_parts(message: Message) -> dict[str, Any]:
    """A message in the form of `TextEnv.messages`."""
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in message.content
    ]
    return {"role": message.role, "content": parts if message.images else message.text}
