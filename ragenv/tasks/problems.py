"""A task for an environment with tools, and how one is read from a dataset's row."""

import copy
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ragenv.chat.message import Message
from ragenv.console.progress import counting
from ragenv.errors import UsageError, printable
from ragenv.splits import SplitVersion, task_id
from ragenv.tasks.chats import before_reply, gold_reply, is_chat
from ragenv.tasks.choices import (
    AnswerAs,
    Choice,
    Item,
    read_choices,
    way_of_answering,
    with_choices,
)
from ragenv.tasks.columns import TEST_COLUMNS, Columns, guess_column
from ragenv.tasks.image_files import ImageFile, ImageReader
from ragenv.tasks.image_marks import (
    Images,
    RowImages,
    bare_words,
    content_of,
    files_in,
    id_with_images,
    refuse_unfilled_places,
    remarks_on_images,
)
from ragenv.tasks.layout import Layout, find_layout
from ragenv.tasks.passages import remarks_on_passages, with_context
from ragenv.tasks.programs import Tests
from ragenv.tasks.sheets import folded
from ragenv.tasks.suites import read_tests, unnamed_definitions
from ragenv.tasks.tables import Table, TableRow, as_text, cell_text, structured
from ragenv.tasks.truths import Truth, read_truths, refuse_totals, remarks_on_answers

logger = logging.getLogger(__name__)

_TO_DEFINE = "\nThe tests use these names, which the program must define:\n"

_Messages = tuple[Mapping[str, str], ...]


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
    wrong_choices: tuple[str, ...] = ()
    """The texts of a multiple-choice question's other choices."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """All the columns of the dataset's row."""
    asked: str = ""
    """The row's bare question, without its passages and choices."""
    is_chat: bool = False
    """Whether the row holds a chat, which is shown without the environment's instructions."""
    scenario: str = ""
    """What a simulated user is told. The model never sees it."""
    steps: tuple[str, ...] = ()
    """The replies and tool calls with which the oracle serves a simulated user."""
    images: Images = field(default_factory=dict)
    """The images by id. The question and the messages have a mark in the place of each."""

    @property
    def image_files(self) -> list[ImageFile]:
        """The images in the order in which they are shown. One may come twice."""
        return files_in((message["content"] for message in self.messages or ()), self.images)

    def copy_of_row(self) -> dict[str, Any]:
        """The row's columns and the fields of its `extra_info`, for the user's own functions.

        If the task has images, then `task_images` holds them as Pillow's.
        """
        columns = {name: value for name, value in self.row.items() if name != "extra_info"}
        row = copy.deepcopy({**columns, **self.extra_info})
        if self.images:
            row["task_images"] = [file.decode().to_pillow() for file in self.image_files]
        return row

    def with_images(self, messages: Sequence[Mapping[str, str]]) -> list[Message]:
        """Some of this task's messages, with the image in the place of each mark."""
        return [Message(it["role"], content_of(it["content"], self.images)) for it in messages]

    def opening(self, instructions: str) -> tuple[Mapping[str, str], ...] | None:
        """The messages that start an episode. None if a question in words is all that the row gives."""
        if self.is_chat or self.messages is None:
            return self.messages
        return _with_question(self.messages, "\n".join(filter(None, [instructions, self.question])))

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
    one_per_tool_set: list[Problem]
    """The first problem with each set of tools, so that a set is checked once and not in each row."""
    mean_pixels: float
    """How many pixels a problem's images have, on average. It is 0 only if none has an image."""


@functools.lru_cache(maxsize=8)
def problems(
    table: Table,
    columns: Columns,
    needs: str | None,
    max_rows: int | None,
    version: SplitVersion = 2,
    image_folder: str | None = None,
) -> Problems:
    """A problem for each row. `needs` is what a row must have besides a question: `answer` or `tests`."""
    rows = table.rows[:max_rows]
    reader = ImageReader(image_folder)
    # A run of version 1 was trained without its column of images.
    finds_images = version > 1 and columns.image is None
    given = columns if finds_images or columns.image else columns.updated({"image": False})
    # Chosen once, so that a blank cell is an error and not a reason to read another column.
    layout = find_layout(rows, given, needs, reader)
    refuse_totals(rows, layout.question, layout.answer)
    for row in rows:
        _check_cells(row, layout)
    choices = [read_choices(row, layout.choices) for row in rows]
    truths, remarks = _truths(rows, layout, choices, columns.answer_as, strict=needs == "answer")
    parsed = [
        _problem(row, layout, choices[n], truths[n], _images(row, layout, columns, reader))
        for n, row in enumerate(counting(f"Reading {table.name}", rows, "rows"))
    ]
    pixels = sum(file.pixel_count for problem in parsed for file in problem.images.values())
    if finds_images and not pixels:
        refuse_unfilled_places(rows, [_first_question(problem) for problem in parsed])
    if version == 1:
        column = columns.question or guess_column("question", rows) or layout.question
        parsed = [
            it if it.images else replace(it, id=_id_v1(row, column))
            for it, row in zip(parsed, rows, strict=True)
        ]
    if layout.prefill:
        remarks.append(
            "A chat's last message from the assistant is shown, as the start of the reply."
        )
    elif gold_reply(rows[0].find(layout.question), rows[0]) is not None:
        remarks.append("A chat's last reply is not shown (columns.prefill).")
    remarks += remarks_on_passages(rows, layout.context)
    remarks += remarks_on_images(rows, [problem.images for problem in parsed])
    say_once(" ".join([f"Columns of {table.name}:", layout.describe(rows), *remarks]))
    by_tools = {tuple(problem.tools_kwargs or ()): problem for problem in reversed(parsed)}
    return Problems(parsed, list(by_tools.values())[::-1], pixels / len(parsed))


def _first_question(problem: Problem) -> str:
    said = (it["content"] for it in problem.messages or () if it["role"] == "user")
    return next(said, "") if problem.is_chat else problem.asked


def _identity(user_texts: Sequence[str]) -> str:
    """The text that is hashed for a task's id: the user's messages, with passages and choices."""
    return "\n".join(user_texts).partition(_TO_DEFINE)[0]


@functools.cache
def say_once(message: str) -> None:
    logger.info("%s", printable(message))


def _check_cells(row: TableRow, layout: Layout) -> None:
    if row.find(layout.question) is None:
        raise row.missing(layout.question)
    for column in sum(layout.roles().values(), ()) if row.shown else ():
        if shown := row.shown.get(folded(column)):
            raise UsageError(
                f"{row.place}: the cell under {column} holds {row.find(column)} but shows {shown}. "
                "Type the value that is meant, in a cell with the format General or Text."
            )


def _images(row: TableRow, layout: Layout, columns: Columns, reader: ImageReader) -> RowImages:
    try:
        return RowImages(row, layout.image, None if columns.image is False else reader)
    except UsageError as error:
        if columns.image:
            raise
        raise UsageError(f"{error} To show no images, set options.columns.image=false.") from None


def _truths(
    rows: Sequence[TableRow],
    layout: Layout,
    choices: Sequence[Sequence[Choice]],
    answer_as: AnswerAs | None,
    strict: bool,
) -> tuple[list[Truth], list[str]]:
    """Each row's accepted answers, and what the user should know of how they were read."""
    if layout.answer is None:
        return [Truth([], None)] * len(rows), []
    truths = read_truths(rows, layout.answer, strict)
    items = {
        index: Item(choices[index], _one_answer(truth, row, layout.answer), row.place)
        for index, (truth, row) in enumerate(zip(truths, rows, strict=True))
        if choices[index] and truth.answers
    }
    if not items:
        if answer_as:
            raise UsageError("columns.answer_as has no effect on a dataset without choices.")
        return truths, remarks_on_answers(truths, rows) if strict else []
    try:
        way = way_of_answering(list(items.values()), answer_as)
    except UsageError:
        if strict or answer_as:
            raise
        return truths, []  # The user's own reward function reads the answers.
    for index, item in items.items():
        truths[index] = Truth(item.accepted(way), truths[index].worked, tuple(item.wrong(way)))
    return truths, [f"An answer names its choice by {way}."]


def _one_answer(truth: Truth, row: TableRow, column: str) -> str:
    """The answer to match with the choices. A list of several stays whole, and so is refused later.

    It could mean any of them, or all of them.
    """
    cell = structured(row.find(column))
    is_several = isinstance(cell, list) and len(cell) > 1 and truth.worked is None
    return cell_text(row.find(column), row) if is_several else truth.answers[0]


def _problem(
    row: TableRow, layout: Layout, choices: Sequence[Choice], truth: Truth, images: RowImages
) -> Problem:
    extra_info = _extra_info(row)
    chat = _chat(row.find(layout.question), row, images, layout.prefill)
    *earlier, asked = _user_texts(row.find(layout.question), chat, row)
    if not asked.strip():
        raise UsageError(f"{row.place} has no question: the user's last message is empty.")
    question = with_choices(with_context(asked, row, layout.context, bool(chat)), choices)
    # verl's rows keep the question without the prompt's instructions there, as `ragenv data` does.
    bare = extra_info.get("question") if question == asked else None
    text = _identity([str(bare)] if bare else [*earlier, question])
    solution = _solution(row.find(layout.solution) if layout.solution else None)
    messages = _messages(chat, question, row.find(layout.system) if layout.system else None, row)
    if layout.image and not chat:  # The place of an image may be in a passage or in a choice.
        question = images.in_question(question)
        messages = messages or (({"role": "user", "content": question},) if images.files else None)
    tests = _tests(row, layout.tests, solution or "", asked) if layout.tests else None
    if tests:
        prompt = "\n".join(message["content"] for message in messages) if messages else question
        if unnamed := unnamed_definitions(tests, solution or "", prompt):
            question += _TO_DEFINE + "\n".join(unnamed)
    else:
        solution = truth.worked or solution
    if not _is_unicode(text + question):
        raise UsageError(
            f"{row.place}: the question holds half of a surrogate pair, as in \\ud83d."
        )
    messages = messages and _with_question(messages, question)
    shown = files_in((message["content"] for message in messages or ()), images.files)
    return Problem(
        id=id_with_images(text, shown),
        question=question,
        answer=truth.answers[0] if truth.answers else None,
        solution=solution,
        tests=tests,
        messages=messages,
        data_source=str(row.find("data_source") or ""),
        extra_info=extra_info,
        ground_truth=_ground_truth(row, layout, truth),
        place=row.place,
        other_answers=tuple(truth.answers[1:]),
        wrong_choices=truth.wrong_choices,
        row=row.values,
        asked=bare_words(str(bare or asked), images.files).partition(_TO_DEFINE)[0],
        is_chat=bool(chat),
        images={file.id: file for file in shown},
    )


def _tests(row: TableRow, column: str, solution: str, question: str) -> Tests:
    # One set may mix asserts with inputs and outputs.
    if (cell := row.find(column, *TEST_COLUMNS)) is None:
        raise row.missing(column)
    return read_tests(cell, solution, question, row)


def _solution(cell: Any) -> str | None:
    """Of a list of solutions, as APPS has, the first is taken."""
    listed = structured(cell)
    first = listed[0] if isinstance(listed, list) and listed else None
    return next((text for text in (first, cell) if isinstance(text, str)), None)


def _ground_truth(row: TableRow, layout: Layout, truth: Truth) -> Any:
    """The answer's cell. If that holds a chat, it is the assistant's last reply."""
    cell = row.find(layout.answer) if layout.answer else None
    return truth.worked if is_chat(cell) else cell


def _extra_info(row: TableRow) -> dict[str, Any]:
    extra_info = structured(row.find("extra_info")) or {}
    if not isinstance(extra_info, dict):
        raise UsageError(f"{row.place}: extra_info must be an object.")
    if not isinstance(structured(extra_info.get("tools_kwargs")) or {}, dict):
        raise UsageError(f"{row.place}: extra_info.tools_kwargs must map tool names to objects.")
    return extra_info


def _chat(cell: Any, row: TableRow, images: RowImages, prefill: bool = False) -> _Messages | None:
    """The chat that a cell holds, up to the reply that is asked for. None for a plain question."""
    parsed = structured(cell)
    starts_with_object = isinstance(parsed, list) and parsed and type(parsed[0]) is dict
    if not isinstance(cell, list | dict) and not starts_with_object:
        return None
    chat = images.in_chat(parsed) if prefill else before_reply(images.in_chat(parsed))
    if any(message.calls for message in chat):
        raise UsageError(f"{row.place}: the messages of a question cannot hold tool calls.")
    return tuple({"role": message.role, "content": message.text} for message in chat)


def _user_texts(cell: Any, chat: _Messages | None, row: TableRow) -> list[str]:
    if chat:
        return [message["content"] for message in chat if message["role"] == "user"]
    return [cell_text(cell, row)]


def _messages(
    chat: _Messages | None, question: str, system: Any, row: TableRow
) -> _Messages | None:
    """The row's chat or question, after its system prompt. None if a plain question is all."""
    if system is None:
        return chat and _with_question(chat, question)
    opening = cell_text(system, row)
    rest = _with_question(chat, question) if chat else ({"role": "user", "content": question},)
    if rest[0]["role"] == "system":
        own, rest = rest[0]["content"], rest[1:]
        opening = own if opening in own else f"{opening}\n\n{own}"
    return {"role": "system", "content": opening}, *rest


def _with_question(messages: _Messages, question: str) -> _Messages:
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    return *messages[:last], {"role": "user", "content": question}, *messages[last + 1 :]


def _is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _id_v1(row: TableRow, column: str) -> str:
    """The row's id under `split_version=1`, which ignores passages, choices and Unicode forms."""
    cell = row.find(column)
    if isinstance(cell, dict):
        texts = [as_text(cell)]
    else:
        texts = _user_texts(cell, _chat(cell, row, RowImages(row)), row)
    given = (row.find("input") or row.values.get("input")) if column == "instruction" else None
    if given:
        texts.append(str(given))
    text = str(_extra_info(row).get("question") or "\n".join(texts))
    return task_id(" ".join(_identity([text]).split()))


def without_nulls(value: Any) -> Any:
    """Drop nulls at any depth: Parquet gives each row the keys of all the others, as nulls."""
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}
