"""A task for an environment with tools, and how one is read from a dataset's row."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from ragenv.errors import UsageError
from ragenv.splits import task_id
from ragenv.tasks.answers import final_answer
from ragenv.tasks.chats import read_chat
from ragenv.tasks.programs import Tests
from ragenv.tasks.suites import read_tests, unnamed_definitions
from ragenv.tasks.tables import Table, TableRow, structured
from ragenv.validation import Settings

_USUAL_COLUMNS = {
    "question": ("question", "problem", "prompt", "messages", "instruction", "query", "text", "input"),
    "answer": (
        "reward_model.ground_truth", "answer", "final_answer", "ground_truth", "expected_answer",
        "target", "label", "solution", "output", "answers", "golden_answers",
    ),
    "solution": ("canonical_solution", "solution", "code", "extra_info.solution", "extra_info.answer"),
    "tests": (
        "extra_info.inputs_outputs", "inputs_outputs", "input_output", "extra_info.test_cases",
        "test_cases", "test_list", "tests", "test",
    ),
}  # fmt: skip
_ROWS_TO_GUESS_FROM = 100
_NO_VALUE = re.compile(r"nan|NaN|NaT|#N/A|#[A-Z/0]+[!?]")
_THOUSANDS_OR_FRACTION = re.compile(r"^[^\w.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*$")
_PYTHON_LIST = re.compile(r"\['.*'\]", re.DOTALL)
_TOTAL = re.compile(r"(?i)(?:grand )?(?:totals?|sum|average):?")
_WITH_DECIMAL_COMMA = re.compile(
    r"(?P<before>[^\d.,(\[{]*)(?P<number>(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+)(?:,\d+)?)"
    r"(?P<after>(?:[eE][-+]?\d+)?[^\d.,]*)"
)
_TO_DEFINE = "\nThe tests use these names, which the program must define:\n"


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

    def names(self) -> list[str]:
        """Every name under which a column may be found."""
        return [
            name for role, given in self for name in ([given] if given else _USUAL_COLUMNS[role])
        ]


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
    other_answers: tuple[str, ...] = ()
    """These are accepted as well as `answer`."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """All the columns of the dataset's row."""

    @property
    def accepted(self) -> tuple[str, ...]:
        return () if self.answer is None else (self.answer, *self.other_answers)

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
    chosen = {role: column or guess_column(role, rows) for role, column in columns}
    parsed = [_problem(row, chosen, needs) for row in rows]
    refuse_total(parsed[-1].question, parsed[-1].place)
    by_tools = {tuple(problem.tools_kwargs or ()): problem for problem in reversed(parsed)}
    return Problems(parsed, list(by_tools.values())[::-1])


def refuse_total(last_question: str, place: str) -> None:
    if _TOTAL.fullmatch(last_question):
        raise UsageError(f"{place} is a spreadsheet's total, and no task. Remove it.")


def guess_column(role: str, rows: Sequence[TableRow]) -> str | None:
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
    identity = str(extra_info.get("question") or "\n".join(user_texts or [question]))
    truth, solution = cell("answer"), cell("solution")
    answers = [] if truth is None else _answers(truth, row, strict=needs == "answer")
    if answers and (final := final_answer(answers[0])):  # The cell holds a whole worked solution.
        solution = answers[0]
        answers = [final_answer(answer) or answer for answer in (final, *answers[1:])]
    solution = solution if isinstance(solution, str) else None
    tests = read_tests(cell("tests"), solution or "", question, row) if needs == "tests" else None
    prompt = "\n".join(message["content"] for message in messages) if messages else question
    if tests and (unnamed := unnamed_definitions(tests, solution or "", prompt)):
        question += _TO_DEFINE + "\n".join(unnamed)
        messages = messages and _with_question(messages, question)
    return Problem(
        id=task_id(" ".join(identity.partition(_TO_DEFINE)[0].split())),
        question=question,
        answer=answers[0] if answers else None,
        solution=solution,
        tests=tests,
        messages=messages,
        data_source=str(row.find("data_source") or ""),
        extra_info=extra_info,
        ground_truth=truth,
        place=row.place,
        other_answers=tuple(answers[1:]),
        row=row.values,
    )


def _messages(value: Any, row: TableRow) -> tuple[Mapping[str, str], ...] | None:
    """The chat that a cell holds, or None if it holds a plain question."""
    parsed = structured(value)
    starts_with_object = isinstance(parsed, list) and parsed and type(parsed[0]) is dict
    if not isinstance(value, list | dict) and not starts_with_object:
        return None
    chat = read_chat(parsed, row)
    if any(message.calls for message in chat):
        raise UsageError(f"{row.place}: the messages of a question cannot hold tool calls.")
    return tuple({"role": message.role, "content": message.text} for message in chat)


def _with_question(
    messages: Sequence[Mapping[str, str]], question: str
) -> tuple[Mapping[str, str], ...]:
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    return *messages[:last], {"role": "user", "content": question}, *messages[last + 1 :]


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(Decimal(repr(value))))  # 1e23 is not 99999999999999991611392.
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return json.dumps(value, default=_text) if isinstance(value, list | dict) else str(value)


def _answers(truth: Any, row: TableRow, strict: bool) -> list[str]:
    """The accepted answers. With `strict`, ragenv is to grade by them, so doubt is an error."""
    listed = structured(truth)
    if row.delimiter and _is_list_of_texts(listed):  # A CSV file has no other way to hold a list.
        values = [*listed, truth]  # The cell's own spelling always wins.
    else:
        values = truth if isinstance(truth, list) else [truth]
    answers = [_text(value).strip() for value in values if value is not None]
    answers = [answer for answer in answers if answer]
    if strict and (doubt := _doubt(values, answers, row)):
        raise UsageError(f"{row.place}: the answer {truth!r:.80} {doubt}")
    if row.delimiter in (";", "\t"):  # Spreadsheets that write 3.5 as 3,5 save with these.
        unmistakable = [answer for answer in answers if not _THOUSANDS_OR_FRACTION.search(answer)]
        answers += filter(None, map(_with_decimal_point, unmistakable))
    return list(dict.fromkeys(answers))


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _doubt(values: Sequence[Any], answers: Sequence[str], row: TableRow) -> str | None:
    """Why the cell cannot be graded against, if it cannot."""
    if not answers or any(map(_NO_VALUE.fullmatch, answers)):
        return "is not an answer."
    if any(isinstance(value, dict) for value in values):
        return "is an object. Name its field, as in columns.answer=answer.FIELD."
    if len(set(answers)) > 1 and not any(isinstance(value, str | bytes) for value in values):
        return (
            "could be one answer or a choice of several. Write one answer as text, and a choice as "
            "a list of texts."
        )
    if row.delimiter and _PYTHON_LIST.fullmatch(answers[0]):
        return "is a list as Python prints it. Write accepted answers as JSON, in double quotes."
    if row.delimiter == ";" and any(map(_THOUSANDS_OR_FRACTION.search, answers)):
        return "could be thousands or a fraction. Write it unmistakably."
    return None


def _with_decimal_point(answer: str) -> str | None:
    """`"1.234,5 kg"` -> `"1234.5 kg"`. None if it is not one number."""
    if (parts := _WITH_DECIMAL_COMMA.fullmatch(answer)) is None:
        return None
    number = re.sub(r"[^\d,]", "", parts["number"]).replace(",", ".")
    return parts["before"] + number + parts["after"]


def without_nulls(value: Any) -> Any:
    """Drop nulls at any depth: Parquet gives each row the keys of all the others, as nulls."""
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}
