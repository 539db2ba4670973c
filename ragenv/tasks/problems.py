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

_USUAL = {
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
    """Text or chat messages. By default `question`, `problem`, `prompt` or the like."""
    answer: str | None = None
    """By default `reward_model.ground_truth`, `answer` or the like. A dot looks inside a column."""
    solution: str | None = None
    """A worked solution or a reference program, for the oracle."""
    tests: str | None = None
    """Asserts, a `check` function, or inputs and outputs."""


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
        given = structured(self.extra_info.get("tools_kwargs"))
        return None if given is None else without_nulls(given)


class Problems(NamedTuple):
    all: list[Problem]
    switching: list[Problem]
    """The first for each different set of tools that a row switches on."""


@functools.lru_cache(maxsize=8)
def problems(table: Table, columns: Columns, needs: str | None, most: int | None) -> Problems:
    """`needs` is what every row must have besides a question: `answer`, `tests` or nothing."""
    rows = table.rows[:most]
    # Chosen once, so that a blank cell is an error and not a reason to read another column.
    chosen = {name: given or _usual(name, rows) for name, given in columns}
    found = [_problem(row, chosen, needs) for row in rows]
    switching = {tuple(problem.tools_kwargs or ()): problem for problem in reversed(found)}
    return Problems(found, list(switching.values())[::-1])


def _usual(name: str, rows: Sequence[TableRow]) -> str | None:
    top = rows[:_ROWS_TO_GUESS_FROM]
    return next((c for c in _USUAL[name] if any(row.find(c) is not None for row in top)), None)


def _problem(row: TableRow, columns: Mapping[str, str | None], needs: str | None) -> Problem:
    def cell(name: str) -> Any:
        named = columns[name]
        value = row.find(named) if named else None
        if value is None and name == "tests":  # One set may mix asserts with inputs and outputs.
            value = row.find(*_USUAL[name])
        if value is None and name in ("question", needs):
            raise row.missing(named or name, "" if named else f" Name one with columns.{name}.")
        return value

    messages = _messages(cell("question"), row)
    users = [message["content"] for message in messages or () if message["role"] == "user"]
    question = users[-1] if users else _text(cell("question"))
    if columns["question"] == "instruction" and (given := row.find("input")):
        question += f"\n{given}"
    extra_info = structured(row.find("extra_info")) or {}
    if not isinstance(extra_info, dict):
        raise UsageError(f"{row.place}: extra_info must be an object.")
    if not isinstance(structured(extra_info.get("tools_kwargs")) or {}, dict):
        raise UsageError(f"{row.place}: extra_info.tools_kwargs must map tool names to objects.")
    truth, solution = cell("answer"), cell("solution")
    answer = None if truth is None else _text(truth[0] if _is_single(truth) else truth).strip()
    if answer and needs == "answer" and _NO_VALUE.fullmatch(answer):
        raise UsageError(f"{row.place}: '{answer}' is not an answer.")
    if answer and (stated := final_answer(answer)):
        solution, answer = answer, stated
    return Problem(
        id=task_id(
            " ".join(str(extra_info.get("question") or "\n".join(users or [question])).split())
        ),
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
    if (messages := _messages(row.find("messages", "conversation"), row)) is None:
        raise row.missing("messages")
    return [(message["role"], message["content"]) for message in messages]


def _messages(value: Any, row: TableRow) -> tuple[Mapping[str, str], ...] | None:
    chat = structured(value)
    if isinstance(value, str) and not (isinstance(chat, list) and chat and type(chat[0]) is dict):
        return None
    if not isinstance(chat, list | dict):
        return None
    if isinstance(chat, list) and all(
        isinstance(message, dict)
        and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in chat
    ) and any(message["role"] == "user" for message in chat):  # fmt: skip
        return tuple({"role": each["role"], "content": each["content"]} for each in chat)
    raise UsageError(
        f"{row.place}: the question must be text, or messages with a role and text content, one "
        f"of them from the user, and not {value!r:.120}."
    )


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def _is_single(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and len(value) == 1


def without_nulls(value: Any) -> Any:
    """Parquet gives each row the keys of all the others, as nulls."""
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}
