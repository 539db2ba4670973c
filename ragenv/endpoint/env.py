"""The environment in which the user's own agent plays a dataset's rows."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self
from weakref import WeakKeyDictionary

from pydantic import PositiveInt, model_validator

from ragenv.config.validation import Command, Settings
from ragenv.core import StepResult
from ragenv.endpoint import open_files
from ragenv.endpoint.recording import Recording
from ragenv.envs.base import TaskEnv
from ragenv.envs.reward_functions import Score, read_score
from ragenv.errors import Outage, UsageError, require
from ragenv.rollout import Ending
from ragenv.rollout.episode import with_added
from ragenv.rollout.instance import Instance
from ragenv.rollout.loop import OwnLoop
from ragenv.rollout.model import Model
from ragenv.splits import Split, SplitVersion, split_version, task_id, text_id
from ragenv.tasks.chats import before_reply, is_chat, read_chat
from ragenv.tasks.columns import Columns, guess_column
from ragenv.tasks.tables import Table, TableRow, as_text, read_table, structured
from ragenv.tasks.task_sets import Files, from_files
from ragenv.tasks.truths import refuse_totals
from ragenv.user.code import warn_once

_TICK_SECONDS = 0.2
_FUNCTIONS_AT_ONCE, _PROGRAMS_AT_ONCE = 256, 32

_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, asyncio.Semaphore]] = (
    WeakKeyDictionary()
)


class AgentColumns(Settings):
    question: str | None = None
    """This column names a task, and so decides its split. By default it is `question`, `prompt` or a
    similar name, and without one the whole row does."""
    solution: str | None = None
    """This column holds a winning reply, or a list with one for each call. The oracle gives them."""


class AgentOptions(Settings):
    agent: str | Callable[..., Any] | None = None
    """A plain or async function of a task and a client, or its name as `file.py:name`."""
    command: Command | None = None
    """A program that reads the task from standard input, and prints its score last."""
    dataset: Files | None = None
    """The tasks: one dataset, or one for each split."""
    columns: AgentColumns = AgentColumns()
    max_rows: PositiveInt | None = None
    """Use only this many rows, from the top of each dataset."""
    concurrency: PositiveInt | None = None
    """How many episodes a process plays at once. By default, 256 functions or 32 programs, or
    fewer if the limit on open files is low."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.agent is None) == (self.command is None):
            raise ValueError("Give either --agent file.py:name or --agent-command.")
        if not self.dataset:
            raise ValueError("An agent needs its tasks: give --dataset FILE.")
        return self


@dataclass(frozen=True, slots=True)
class AgentTask:
    id: str
    question: str
    asked: str
    """The question, or the user's last message if it is a chat. Empty if no column holds one."""
    row: TableRow


class RunningAgent(Protocol):
    """The user's agent while it plays one episode."""

    @property
    def result(self) -> asyncio.Future[Any]:
        """What it returns, or an `Outage` that says how it failed."""

    async def explain_hang(self, message: str) -> str | None:
        """`message`, and where it hangs. None if it may be held up by another, and should start again."""

    def stop(self) -> None:
        """End it, as far as it can be ended."""


class AgentEnv(TaskEnv[AgentTask], OwnLoop):
    """`options` are the fields of `AgentOptions`. It has no `step`: the agent plays by itself."""

    tools = ()  # The agent offers its own with each call.

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = AgentOptions.parse(options)
        assert settings.dataset is not None
        self._server = require("ragenv.endpoint.server", "agent")
        self._agent = (
            require("ragenv.endpoint.programs", "agent").ProgramAgent(settings.command)
            if settings.command
            else require("ragenv.endpoint.functions", "agent").FunctionAgent(settings.agent)
        )
        names = Columns(question=settings.columns.question).names()
        self.tasks = from_files(
            settings.dataset,
            split,
            lambda name: _tasks(
                read_table(name, names), settings.columns, settings.max_rows, split_version()
            ),
        )
        self._recording: Recording | None = None

    def begin(self, task: AgentTask) -> str:
        column = guess_column("answer", [task.row])
        self.reference_answer = as_text(task.row.find(column)) if column else ""
        return task.question

    def step(self, action: str) -> StepResult:
        raise UsageError(
            "An agent plays its tasks by itself, so it needs a model or --policy oracle, in "
            "ragenv eval or in training."
        )

    def solve(self) -> list[str] | None:
        """The replies in the row's solution that have not yet been given."""
        column = self._options.columns.solution
        if column is None:
            raise UsageError("An agent's oracle needs its replies: set options.columns.solution.")
        solution = self.task.row.find(column)
        listed = structured(solution) if self.task.row.delimiter else solution  # CSV has no lists.
        replies = listed if isinstance(listed, list) else [solution]
        given = self._recording.call_count if self._recording else 0
        return [as_text(reply) for reply in replies if reply is not None][given:]

    async def play_turns(self, instance: Instance, model: Model) -> None:
        """Let the agent play. Its calls to the model become the turns."""
        game, turns = instance.game, instance.turns
        recording = Recording(instance, model)
        try:
            score = await self._score(recording, game.settings.seconds)
        finally:
            recording.close()
            turns += recording.turns()
        game.observation = ""
        if score is None:
            game.ending = recording.limit_reached
            return
        game.ending, game.success = Ending.TERMINATED, score.success
        game.metrics |= score.parts
        turns[-1] = with_added(turns[-1], reward=float(score.value))

    async def _score(self, recording: Recording, seconds: float) -> Score | None:
        """The agent's score, or None if it gave up because the episode had reached a limit."""
        usual = _PROGRAMS_AT_ONCE if self._options.command else _FUNCTIONS_AT_ONCE
        fitting = open_files.episodes_that_fit(recording.max_calls)
        at_once = self._options.concurrency or min(usual, fitting)
        slots_by_size = _slots.setdefault(asyncio.get_running_loop(), {})
        slots = slots_by_size.setdefault(at_once, asyncio.Semaphore(at_once))
        if slots.locked() and at_once == fitting:
            warn_once(
                f"The limit on open files lets only {at_once} agents play at once. For more, raise it "
                "(ulimit -Hn), lower turn.max_turns, or set options.concurrency."
            )
        self._recording = recording
        try:
            async with slots:
                connections = open_files.connections_for_each(at_once)
                result = await self._play(recording, seconds, connections)
        finally:
            self._recording = None
        if recording.limit_reached and (result is None or isinstance(result, Outage)):
            limit = recording.limit_reached.replace("_", " ")
            cause = str(result or "The agent gave no score.")
            warn_once(f"An episode met its {limit}, and scores 0.", cause)
            return None
        if isinstance(result, Outage):
            raise result
        score = None if isinstance(result, str | bytes) else read_score(result)
        if score is None or not math.isfinite(score.value):
            raise Outage(
                f"The agent must give a number or a dict with 'score', not {result!r:.200}."
            )
        if not recording.call_count:
            if recording.limit_reached:
                return None
            raise Outage(
                "The agent made no call to the model. It must use the client that it is given, or "
                "as a program the variables OPENAI_BASE_URL and OPENAI_API_KEY."
            )
        return score

    async def _play(self, recording: Recording, seconds: float, max_connections: int) -> Any:
        server = self._server.shared_server()
        while True:
            with server.key_for(recording) as key:
                row = self.task.row.values
                running: RunningAgent = self._agent.start(row, server.url, key, max_connections)
                try:
                    if await _ends_in_time(running, recording, seconds):
                        return running.result.result()
                    message = (
                        f"The agent hung: it made no call for {seconds:g} s (envs.agent.seconds)."
                    )
                    if explained := await running.explain_hang(message):
                        if recording.limit_reached in (Ending.TURN_LIMIT, Ending.CONTEXT_LIMIT):
                            return Outage(explained)  # It kept on trying a call that was refused.
                        raise Outage(explained)
                finally:
                    running.stop()
            recording.clear()


async def _ends_in_time(running: RunningAgent, recording: Recording, seconds: float) -> bool:
    """Only the agent's own time counts, from its last call on.

    Ticks are counted, and no clock is read, since the event loop stands still during an update.
    """
    idle_seconds, call_count = 0.0, 0
    while idle_seconds < seconds:
        await asyncio.wait(
            [running.result, recording.failure],
            timeout=_TICK_SECONDS,
            return_when=asyncio.FIRST_COMPLETED,
        )
        if recording.failure.done():
            raise recording.failure.result()
        if running.result.done():
            return True
        idle_seconds += _TICK_SECONDS
        if recording.is_answering or recording.call_count > call_count:
            idle_seconds, call_count = 0.0, recording.call_count
    return False


@functools.lru_cache(maxsize=8)
def _tasks(
    table: Table, columns: AgentColumns, max_rows: int | None, version: SplitVersion
) -> Sequence[AgentTask]:
    rows = table.rows[:max_rows]
    if columns.solution and all(row.find(columns.solution) is None for row in rows):
        raise rows[0].missing(columns.solution)
    column = columns.question or guess_column("question", rows)
    tasks = []
    for row in rows:
        if (question := row.find(column) if column else row.values) is None:
            raise row.missing(str(column))
        text = as_text(question)
        name, asked = _naming_texts(question, row)
        id = task_id(" ".join(text.split())) if version == 1 else text_id(name)
        tasks.append(AgentTask(id, text, asked if column else "", row))
    refuse_totals(rows, column, guess_column("answer", rows))
    return tasks


def _naming_texts(question: Any, row: TableRow) -> tuple[str, str]:
    """The text that makes a task what it is, and what the user asks in it.

    The order of a row's columns is no part of the task, and nor is a reply at the end of a chat.
    """
    if is_chat(question):
        with contextlib.suppress(UsageError):  # Only the agent has to be able to read it.
            chat = before_reply(read_chat(question, row))
            asked = [message.text for message in chat if message.role == "user"][-1]
            return "\n".join(message.text for message in chat), asked
    text = as_text(dict(sorted(question.items())) if isinstance(question, dict) else question)
    return text, text
