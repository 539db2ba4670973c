"""Decides which column of a dataset is the question, which is the answer, and so on.

A column is known by its name. Where several could play one part and they hold different things,
nothing is guessed: the error names them, and the setting that decides.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from ragenv.errors import UsageError
from ragenv.tasks.answers import final_answer
from ragenv.tasks.chats import SYSTEM_COLUMNS, gold_reply, is_chat, read_chat, skip_image
from ragenv.tasks.columns import (
    ANSWERS,
    CHOICES,
    CONTEXTS,
    ONE_CHOICE,
    QUESTIONS,
    SOLUTIONS,
    TEST_COLUMNS,
    USUAL,
    VERL_ANSWER,
    WITH_ANY,
    WITH_TESTS,
    Columns,
    guess_column,
    may_be_answer,
)
from ragenv.tasks.image_columns import image_columns
from ragenv.tasks.image_files import ImageReader
from ragenv.tasks.quantities import as_number
from ragenv.tasks.sheets import folded
from ragenv.tasks.tables import TableRow, as_text, structured
from ragenv.tasks.truths import read_truth

_SAMPLE_ROWS = 500
_SHARE_THAT_AGREES = 0.9
_ROLES = ("question", "image", *list(USUAL)[1:])


@dataclass(frozen=True)
class Layout:
    """The columns that one dataset's rows are read from."""

    question: str
    context: tuple[str, ...]
    choices: tuple[str, ...]
    system: str | None
    answer: str | None
    solution: str | None
    tests: str | None
    prefill: bool
    """Whether a chat's last message from the assistant belongs to the prompt."""
    image: tuple[str, ...] = ()

    def roles(self) -> dict[str, tuple[str, ...]]:
        """The columns of each role that has any."""
        roles = {role: names for role in _ROLES if (names := getattr(self, role))}
        return {role: (it,) if isinstance(it, str) else it for role, it in roles.items()}

    def describe(self, rows: Sequence[TableRow]) -> str:
        """`"question = q; answer = a. Unused: id."`, with the names as the dataset spells them."""
        spelled = {folded(name): name for name in _column_names(rows)}
        roles = self.roles()
        if self.tests:  # They alone decide the reward.
            roles.pop("answer", None)
        others = WITH_ANY + WITH_TESTS if self.tests else WITH_ANY
        roles["also read"] = tuple(
            name for name in others if folded(name) in spelled and name != self.question
        )
        parts = [
            f"{role} = {', '.join(spelled.get(folded(name), name) for name in names)}"
            for role, names in roles.items()
            if names
        ]
        unused = _unused(rows, sum(roles.values(), ()))
        return f"{'; '.join(parts)}. Unused: {', '.join(unused) or 'none'}."


def find_layout(
    rows: Sequence[TableRow], given: Columns, needs: str | None, reader: ImageReader
) -> Layout:
    """`needs` is what every row must have besides a question: `answer`, `tests` or nothing."""
    finder = _Finder(rows)
    for role in _ROLES:
        names = getattr(given, role)
        for name in [names] if isinstance(names, str) else names or ():
            if not finder.present([name]):
                raise rows[0].missing(name, f" Check columns.{role}.")
    question = given.question or finder.question()
    answer = given.answer or finder.answer(needs != "tests", question if given.prefill else None)
    tests = (given.tests or finder.tests()) if needs == "tests" else None
    if needs and not {"answer": answer, "tests": tests}[needs]:
        raise rows[0].missing(needs, f" Name one with columns.{needs}.")
    solution = given.solution or next(iter(finder.present(SOLUTIONS)), None)
    taken = [name for name in (question, answer, solution, tests, *(given.image or ())) if name]
    context, choices, system = finder.additions(given, question, taken)
    if given.prefill and answer == question:
        raise UsageError("With columns.prefill=true, the chat cannot hold the answer too.")
    prefill = _has_prefill(rows, question, answer) if given.prefill is None else given.prefill
    layout = Layout(question, context, choices, system, answer, solution, tests, prefill)
    images = finder.images(layout, given, reader) if given.image is None else given.image
    layout = replace(layout, image=images or ())
    if not (given.question or images):
        finder.check_that_questions_differ(layout)
    if finder.doubts:
        raise UsageError(f"{rows[0].place}: {' '.join(finder.doubts)}")
    return layout


class _Finder:
    """Looks for each role's column, and collects what is ambiguous, so that one error says it all."""

    def __init__(self, rows: Sequence[TableRow]) -> None:
        self._rows = rows
        self._sample = rows[:: max(1, len(rows) // _SAMPLE_ROWS)]
        self._spelled = {folded(name): name for name in _column_names(rows)}
        self.doubts: list[str] = []

    def present(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that have a value in some row."""
        found = []
        for name in names:
            # A field inside a column is looked for only in the sample, as that takes longer.
            if folded(name) in self._spelled:
                rows = self._rows
            else:
                rows = self._sample if folded(name.split(".")[0]) in self._spelled else ()
            if any(row.find(name) is not None for row in rows):
                found.append(name)
        return found

    def question(self) -> str:
        candidates = next(filter(None, map(self.present, QUESTIONS)), None)
        if candidates is None:
            raise self._rows[0].missing("question", " Name one with columns.question.")
        first, *others = candidates
        if first == "question.stem":
            return first
        agree = all(self._same_question(first, other) for other in others)
        if self._is_verl(candidates) and not (agree and not self.present(CONTEXTS + CHOICES)):
            return "prompt"
        if not agree:
            self._doubt("question", candidates, " One that adds to it is columns.context.")
        return first

    def answer(self, is_graded: bool, but_not: str | None) -> str | None:
        for rank in ANSWERS:
            names = self.present(name for name in rank if name != but_not)
            candidates = [name for name in names if may_be_answer(name, self._sample)]
            if candidates:
                first, *others = candidates
                if is_graded and not all(self._same_answer(first, other) for other in others):
                    self._doubt("answer", candidates)
                return first
        return None

    def tests(self) -> str | None:
        """The column of tests. Of several, `test` is taken if there is an `entry_point` for it."""
        candidates = self.present(TEST_COLUMNS)
        if "test" in candidates and self.present(["entry_point"]):
            return "test"
        return next(iter(candidates), None)

    def additions(
        self, given: Columns, question: str, taken: Sequence[str]
    ) -> tuple[tuple[str, ...], tuple[str, ...], str | None]:
        """The columns of the context, the choices and the system prompt."""
        named = [*taken, *(given.context or ()), *(given.choices or ()), given.system or ""]
        is_whole = self._is_verl([question])  # verl shows the model nothing but `prompt`.

        def free(names: Iterable[str]) -> list[str]:
            found = [] if is_whole else self.present(names)
            return [name for name in found if folded(name) not in map(folded, named)]

        context, choices, system = given.context, given.choices, given.system
        if context is None:
            context = tuple(free(CONTEXTS))
            # Some datasets keep a whole formatted example there, with its answer.
            if not given.question and free(["text"]) and not self._quotes("text", question):
                self.doubts.append(
                    "The column text may be a passage that the question needs. Set "
                    "columns.context=text to show it, or columns.context=false."
                )
        if choices is None:
            if len(lists := free(CHOICES)) > 1:
                self._doubt("choices", lists)
            choices = tuple(lists[:1] or free(self._one_column_each()))
        if system is None:
            system = next(iter(free(SYSTEM_COLUMNS)), None)
        return context or (), choices or (), system or None

    def images(self, layout: Layout, given: Columns, reader: ImageReader) -> tuple[str, ...]:
        """A column that only its name made the context or a choice may hold images instead."""
        named = replace(layout, context=given.context or (), choices=given.choices or ())
        free = _unused(self._rows, (*sum(named.roles().values(), ()), *WITH_ANY))
        found, in_doubt = image_columns(self._rows, free, reader)
        if in_doubt:
            self.doubts.append(
                f"There are images in {', '.join(in_doubt)}. To show them, set "
                f"'options.columns.image=[{','.join(in_doubt)}]', or else set it to false."
            )
        return found

    def check_that_questions_differ(self, layout: Layout) -> None:
        """Object if many different tasks have the same question. That column may be an instruction."""
        shown = [layout.question, *layout.context, *layout.choices, layout.system]
        prompts = self._count_distinct(shown)
        graded = layout.tests or layout.answer
        if graded and self._count_distinct([*shown, graded]) == prompts:
            return  # The rows that repeat a prompt repeat its task.
        hidden = _unused(self._rows, sum(layout.roles().values(), ()))
        if layout.solution == "code" and not layout.tests:  # The question may be about that code.
            hidden.append("code")
        varied = [
            name
            for name in hidden
            if self._count_distinct([name]) >= 2 * prompts and self._is_prose(name)
        ]
        if varied:
            self.doubts.append(
                f"The column {layout.question} has only {prompts} different values in "
                f"{len(self._sample)} rows, so the task may be in {_either(varied)}. Set "
                "columns.question, or add that column with columns.context."
            )

    def _doubt(self, role: str, candidates: Sequence[str], remark: str = "") -> None:
        names = _either([self._spelled.get(folded(name), name) for name in candidates])
        self.doubts.append(f"The {role} could be in {names}. Choose with columns.{role}.{remark}")

    def _is_verl(self, questions: Sequence[str]) -> bool:
        if "prompt" not in questions or not self.present([VERL_ANSWER]):
            return False
        return is_chat(self._sample[0].find("prompt"))

    def _pairs(self, one: str, other: str) -> list[tuple[Any, Any, TableRow]]:
        cells = ((row.find(one), row.find(other), row) for row in self._sample)
        return [(a, b, row) for a, b, row in cells if a is not None and b is not None]

    def _same_question(self, one: str, other: str) -> bool:
        """Whether one column is the other, or the other inside a template that is always the same."""
        templates: list[str | None] = []
        for *cells, row in self._pairs(one, other):
            short, long = sorted((_words(cell, row) for cell in cells), key=len)
            start = long.rfind(short)
            templates.append(long[:start] + long[start + len(short) :] if start >= 0 else None)
        usual = max(set(templates) - {None}, key=templates.count, default="")
        return _mostly([template == usual for template in templates])

    def _same_answer(self, one: str, other: str) -> bool:
        return _mostly(
            [
                not set(read_truth(a, row).answers).isdisjoint(read_truth(b, row).answers)
                for a, b, row in self._pairs(one, other)
            ]
        )

    def _quotes(self, column: str, question: str) -> bool:
        pairs = self._pairs(column, question)
        return _mostly([_words(asked, row) in _words(text, row) for text, asked, row in pairs])

    def _one_column_each(self) -> list[str]:
        """A run of columns such as option_a, option_b, option_c."""
        for prefix in ONE_CHOICE:
            for labels in (ascii_uppercase, "123456789", "0123456789"):
                run = []
                for label in labels:
                    if (name := self._spelled.get(folded(prefix + label))) is None:
                        break
                    run.append(name)
                if labels[0] == "1" and folded(prefix + "0") in self._spelled:
                    continue
                # Columns a, b and c are more often a formula's numbers, and answer_1 an alias.
                is_weak = prefix in ("answer", "")
                if len(run) >= 2 and (not is_weak or self._are_choices(run)):
                    return run
                if len(run) >= 3 and self._may_be_choices(run, by_number=labels[0].isdigit()):
                    self.doubts.append(
                        f"The columns {', '.join(run)} may be the question's choices. Set "
                        f"columns.choices=[{','.join(run)}] to show them, or columns.choices=false."
                    )
        return []

    def _may_be_choices(self, columns: Sequence[str], by_number: bool) -> bool:
        """Whether each answer is the number of one of those columns, or else the words in one."""
        column = guess_column("answer", self._sample)

        def names_one(row: TableRow) -> bool:
            answer = str(row.find(column or ""))
            if by_number:
                return answer in [name[-1] for name in columns]
            return as_number(answer) is None and answer in map(row.find, columns)

        return column is not None and all(map(names_one, self._sample))

    def _are_choices(self, columns: Sequence[str]) -> bool:
        """Whether their names end in A, B, C, or else the answers are those columns' letters."""
        if len(columns) >= 3 and columns[0].endswith("A"):
            return True
        answer = guess_column("answer", self._sample)
        letters = {name[-1].upper() for name in columns if name[-1].isalpha()}
        return answer is not None and all(
            str(row.find(answer)).upper() in letters for row in self._sample
        )

    def _count_distinct(self, columns: Sequence[str | None]) -> int:
        names = list(filter(None, columns))
        return len({tuple(as_text(row.find(name)) for name in names) for row in self._sample})

    def _is_prose(self, column: str) -> bool:
        cells = [row.find(column) for row in self._sample]
        has_words = [is_chat(it) or (isinstance(it, str) and " " in it) for it in cells]
        return 2 * sum(has_words) > len(cells)


def _has_prefill(rows: Sequence[TableRow], question: str, answer: str | None) -> bool:
    """Whether every chat ends in the same start of a reply, which is no row's answer."""
    start = gold_reply(rows[0].find(question), rows[0])
    if start is None or answer is None or answer == question or final_answer(start):
        return False
    if any(gold_reply(row.find(question), row) != start for row in rows):
        return False
    answers = {it for row in rows for it in read_truth(row.find(answer), row).answers[:1]}
    # One text cannot be the right reply where the answers differ. `prompt` says what it is by its name.
    is_no_reply = len(answers) > 1 or question == "prompt"
    words = re.findall(r"\w+", start.casefold())
    return is_no_reply and not any(
        {*re.findall(r"\w+", it.casefold())} <= {*words} for it in answers
    )


def _column_names(rows: Sequence[TableRow]) -> list[str]:
    headers = dict.fromkeys(tuple(row.values) for row in rows)
    return list(dict.fromkeys(name for header in headers for name in header))


def _unused(rows: Sequence[TableRow], used: Iterable[str]) -> list[str]:
    heads = {folded(part) for name in used for part in (name, name.split(".")[0])}
    return [name for name in _column_names(rows) if folded(name) not in heads]


def _words(cell: Any, row: TableRow) -> str:
    """The letters and digits of a text, or of what the user says in a chat."""
    if is_chat(cell):
        chat = read_chat(structured(cell), row, skip_image)
        cell = " ".join(message.text for message in chat if message.role == "user")
    return re.sub(r"\W+", "", as_text(cell).casefold())


def _mostly(checks: Sequence[bool]) -> bool:
    return sum(checks) >= _SHARE_THAT_AGREES * len(checks)


def _either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
