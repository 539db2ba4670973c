"""A dataset's rows as an agent's tasks. The score is what the agent returns."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ragenv.endpoint.options import AgentColumns, AgentOptions
from ragenv.endpoint.tasks import Attempt, Result
from ragenv.envs.base import TaskEnv
from ragenv.envs.reward_functions import read_score
from ragenv.errors import Outage, UsageError
from ragenv.rollout import Ending
from ragenv.rollout.instance import Instance
from ragenv.splits import Split, SplitVersion, in_split_of, split_version, task_id, text_id
from ragenv.tasks.chats import before_reply, is_chat, read_chat
from ragenv.tasks.columns import Columns, guess_column
from ragenv.tasks.image_columns import image_columns
from ragenv.tasks.image_files import ImageReader
from ragenv.tasks.tables import Table, TableRow, as_text, read_table, structured
from ragenv.tasks.task_sets import from_files
from ragenv.tasks.truths import refuse_totals
from ragenv.user.code import warn_once


@dataclass(frozen=True, slots=True)
class AgentTask:
    id: str
    question: str
    asked: str
    """The question, or the user's last message if it is a chat. Empty if no column holds one."""
    row: TableRow


class DatasetTasks:
    open_files = 0

    def __init__(self, settings: AgentOptions, split: Split | None) -> None:
        self.env = _Rows(split=split, settings=settings)
        self._solution_column = settings.columns.solution

    @contextlib.asynccontextmanager
    async def attempt(self, instance: Instance) -> AsyncIterator[Attempt]:
        yield _RowAttempt(self.env.task.row.values)

    def solution(self) -> list[str]:
        if self._solution_column is None:
            raise UsageError("An agent's oracle needs its replies: set options.columns.solution.")
        row = self.env.task.row
        solution = row.find(self._solution_column)
        listed = structured(solution) if row.delimiter else solution  # CSV has no lists.
        replies = listed if isinstance(listed, list) else [solution]
        return [as_text(reply) for reply in replies if reply is not None]


class _Rows(TaskEnv[AgentTask]):
    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings: AgentOptions = options["settings"]
        assert settings.dataset is not None
        names = Columns(question=settings.columns.question).names()
        self.tasks = from_files(
            settings.dataset,
            split,
            lambda name: _tasks(
                read_table(name, names), settings.columns, settings.max_rows, split_version()
            ),
        )

    def begin(self, task: AgentTask) -> str:
        column = guess_column("answer", [task.row])
        self.reference_answer = as_text(task.row.find(column)) if column else ""
        return task.question


@dataclass(frozen=True)
class _RowAttempt:
    task: Mapping[str, Any]
    workspace: None = None

    async def score(self, returned: Any, limit: Ending | None) -> Result:
        if limit and (returned is None or isinstance(returned, Outage)):
            cause = str(returned or "The agent gave no score.")
            warn_once(f"An episode met its {limit.replace('_', ' ')}, and scores 0.", cause)
            return None, limit
        if isinstance(returned, Outage):
            raise returned
        score = None if isinstance(returned, str | bytes) else read_score(returned)
        if score is None or not math.isfinite(score.value):
            raise Outage(
                f"The agent must give a number or a dict with 'score', not {returned!r:.200}."
            )
        return score, Ending.TERMINATED


@functools.lru_cache(maxsize=8)
def _tasks(
    table: Table, columns: AgentColumns, max_rows: int | None, version: SplitVersion
) -> Sequence[AgentTask]:
    rows = table.rows[:max_rows]
    if columns.solution and all(row.find(columns.solution) is None for row in rows):
        raise rows[0].missing(columns.solution)
    column = columns.question or guess_column("question", rows)
    pictured = () if columns.question or version == 1 else _image_columns(rows, column)
    tasks = []
    for row in rows:
        if (question := row.find(column) if column else row.values) is None:
            raise row.missing(str(column))
        text = as_text(question)
        name, asked = _naming_texts(question, row)
        id = task_id(" ".join(text.split())) if version == 1 else text_id(name)
        if cells := [cell for each in pictured if (cell := row.find(each))]:
            images = task_id(as_text(cells))  # All the rows about one image share a split.
            id = in_split_of(images, task_id(id + images))
        tasks.append(AgentTask(id, text, asked if column else "", row))
    refuse_totals(rows, column, guess_column("answer", rows))
    return tasks


def _image_columns(rows: Sequence[TableRow], question: str | None) -> list[str]:
    """The columns that may hold images. Only the agent has to be able to read those."""
    names = dict.fromkeys(name for row in rows for name in row.values if name != question)
    found, in_doubt = image_columns(rows, list(names), ImageReader())
    return [*found, *in_doubt]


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
