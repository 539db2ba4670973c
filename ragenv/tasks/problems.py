"""A task for an environment with tools, and how one is read from a dataset's row."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ragenv.errors import UsageError
from ragenv.splits import task_id
from ragenv.tasks.answers import final_answer
from ragenv.tasks.programs import Tests
from ragenv.tasks.suites import read_tests
from ragenv.tasks.tables import Table, TableRow, structured
from ragenv.validation import Settings

_USUAL_COLUMNS = {
    "question": ("question", "problem", "prompt", "messages", "instruction", "query", "text", "input"),
    "answer": (
        "reward_model.ground_truth", "answer", "final_answer", "ground_truth", "expected_answer",
        "target", "label", "solution", "output",
    ),
    "solution": ("canonical_solution", "solution", "code", "extra_info.solution", "extra_info.answer"),
    "tests": (
        "extra_info.inputs_outputs", "inputs_outputs", "input_output", "extra_info.test_cases",
        "test_cases", "test_list", "tests", "test",
    ),
}  # fmt: skip
_ROWS_TO_GUESS_FROM = 100
_NO_VALUE = re.compile(r"nan|NaN|#N/A|#[A-Z/0]+[!?]")


class Columns(Settings):
    question: str | None = None
    """This column holds the question, as text or as chat messages. By default it is `question`,
    `problem`, `prompt` or a similar name."""
    answer: str | None = None
    """This column holds the right answer, and `a.b` means the field `b` inside the column `a`. By
    default it is `reward_model.ground_truth`, `answer` or a similar name."""
    solution: str | None = None
    """This column holds a worked solution or a reference program, which the oracle plays."""
    tests: str | None = None
    """This column holds a program's tests: asserts, a `check` function, or inputs and outputs."""


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    question: str
    answer: str | None = None
    solution: str | None = None
    """A worked solution or a program."""
    tests: Tests | None = None
    messages: tuple[Mapping[str, str], ...] | None = None
    data_source: str = ""
    extra_info: Mapping[str, Any] = field(default_factory=dict)
    ground_truth: Any = None
    """The answer as the row gave it, for a custom reward function."""
    place: str = ""

    @property
    def tools_kwargs(self) -> Mapping[str, Mapping[str, Any]] | None:
        """The tools that the row switches on, with their arguments; None leaves all of them on."""
        kwargs = structured(self.extra_info.get("tools_kwargs"))
        return None if kwargs is None else without_nulls(kwargs)


class Problems(NamedTuple):
    all: list[Problem]
    switching: list[Problem]
    """One problem for each distinct set of tools that the rows switch on: the first that has it."""


@functools.lru_cache(maxsize=8)
def problems(table: Table, columns: Columns, needs: str | None, max_rows: int | None) -> Problems:
    """`needs` is what every row must have besides a question: `answer`, `tests` or nothing."""
    rows = table.rows[:max_rows]
    # Chosen once, so that a blank cell is an error and not a reason to read another column.
    chosen = {role: column or _guess_column(role, rows) for role, column in columns}
    parsed = [_problem(row, chosen, needs) for row in rows]
    by_tools = {tuple(problem.tools_kwargs or ()): problem for problem in reversed(parsed)}
    return Problems(parsed, list(by_tools.values())[::-1])


def _guess_column(role: str, rows: Sequence[TableRow]) -> str | None:
    for column in _USUAL_COLUMNS[role]:
        if any(row.find(column) is not None for row in rows[:_ROWS_TO_GUESS_FROM]):
            return column
    return None


def _problem(row: TableRow, columns: Mapping[str, str | None], needs: str | None) -> Problem:
    def cell(role: str) -> Any:
        column = columns[role]
        value = row.find(column) if column else None
        if value is None and role == "tests":  # One set may mix asserts with inputs and outputs.
            value = row.find(*_USUAL_COLUMNS[role])
        if value is None and role in ("question", needs):
            raise row.missing(column or role, "" if column else f" Name one with columns.{role}.")
        return value

    messages = _messages(cell("question"), row)
    user_texts = [message["content"] for message in messages or () if message["role"] == "user"]
    question = user_texts[-1] if user_texts else _text(cell("question"))
    if columns["question"] == "instruction" and row.find("input"):  # Alpaca's format.
        question += f"\n{row.find('input')}"
    extra_info = structured(row.find("extra_info")) or {}
    if not isinstance(extra_info, dict):
        raise UsageError(f"{row.place}: extra_info must be an object.")
    if not isinstance(structured(extra_info.get("tools_kwargs")) or {}, dict):
        raise UsageError(f"{row.place}: extra_info.tools_kwargs must map tool names to objects.")
    truth, solution = cell("answer"), cell("solution")
    answer = None if truth is None else _answer_text(truth)
    if answer and needs == "answer" and _NO_VALUE.fullmatch(answer):
        raise UsageError(f"{row.place}: '{answer}' is not an answer.")
    if answer and (final := final_answer(answer)):  # The cell holds a whole worked solution.
        solution = answer
        answer = final
    identity = str(extra_info.get("question") or "\n".join(user_texts or [question]))
    return Problem(
        id=task_id(" ".join(identity.split())),
        question=question,
        answer=answer,
        solution=solution if isinstance(solution, str) else None,
        tests=read_tests(cell("tests"), f"{solution}", question, row) if needs == "tests" else None,
        messages=messages,
        data_source=str(row.find("data_source") or ""),
        extra_info=extra_info,
        ground_truth=truth,
        place=row.place,
    )


def read_chat(row: TableRow) -> list[tuple[str, str]]:
    """The role and text of each of a row's messages."""
    messages = _messages(row.find("messages", "conversation"), row)
    if messages is None:
        raise row.missing("messages")
    return [(message["role"], message["content"]) for message in messages]


def _messages(value: Any, row: TableRow) -> tuple[Mapping[str, str], ...] | None:
    """The chat that a cell holds, or None if it holds a plain question."""
    chat = structured(value)
    starts_with_object = isinstance(chat, list) and chat and type(chat[0]) is dict
    if not isinstance(value, list | dict) and not starts_with_object:
        return None
    is_chat = isinstance(chat, list) and all(map(_is_message, chat))
    if is_chat and any(message["role"] == "user" for message in chat):
        return tuple({"role": message["role"], "content": message["content"]} for message in chat)
    raise UsageError(
        f"{row.place}: the question must be text, or messages with a role and text content, one "
        f"of them from the user, and not {value!r:.120}."
    )


def _is_message(value: Any) -> bool:
    keys = ("role", "content")
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in keys)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def _answer_text(truth: Any) -> str:
    if isinstance(truth, Sequence) and not isinstance(truth, str) and len(truth) == 1:
        truth = truth[0]
    return _text(truth).strip()


def without_nulls(value: Any) -> Any:
    """Drop nulls at any depth: Parquet gives each row the keys of all the others, as nulls."""
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}
