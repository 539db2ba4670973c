"""Reads the right answers from a dataset's cells, and refuses those that could be misread."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ragenv.chat.reasoning import after_reasoning
from ragenv.errors import UsageError
from ragenv.tasks.answers import final_answer
from ragenv.tasks.chats import gold_reply, is_chat
from ragenv.tasks.quantities import as_number
from ragenv.tasks.sheets import folded
from ragenv.tasks.tables import TableRow, cell_text, structured

# What spreadsheets, pandas and R write where a value is missing or could not be computed.
_NO_VALUE = re.compile(r"nan|NaN|NaT|<NA>|#?N/A|n/a|#[A-Z/0]+[!?]")
_HEADING = re.compile(r"(?m)^#{4,}(?=.*\n\s*\S)")
_PYTHON_LIST = re.compile(r"\['.*'\]", re.DOTALL)
_MONEY = r"[$€£¥]?\s?(?:\d+(?:\.\d+)?|\d{1,3}(?:,\d{3})+\.\d+)\s?[%€]?"
_ACCOUNTANTS_NEGATIVE = re.compile(rf"[$€£¥]?\s?\({_MONEY}\)|{_MONEY}(?:,\d+)?-")
_THOUSANDS_OR_FRACTION = re.compile(r"[^\w.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*")
_WITH_DECIMAL_COMMA = re.compile(
    r"(?P<before>[^\d.,(\[{]*)(?P<number>(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+)(?:,\d+)?)"
    r"(?P<after>(?:[eE][-+]?\d+)?[^\d.,]*)"
)
_LOCAL_DATE = re.compile(
    r"\d{1,4}([./])\d\d?\1\d{2,4}|\d\d?[ -][^\W\d]{3}(?:[ -]\d{2,4}|(?<=-...))"
)
_AS_IT_STANDS = 'If it is meant as it stands, write it as a list of one text: ["{}"].'


class Truth(NamedTuple):
    answers: list[str]
    """Each of these is accepted."""
    worked: str | None
    """The cell's whole text, if that is a worked solution which ends in the answer."""
    wrong_choices: tuple[str, ...] = ()


def read_truth(cell: Any, row: TableRow) -> Truth:
    if is_chat(cell):
        reply = gold_reply(cell, row) or ""
        said = after_reasoning(reply).strip()
        return Truth([_marked_answer(said) or said] if said else [], reply or None)
    texts = (cell_text(value, row).strip() for value in _values(cell, row) if value is not None)
    answers = [text for text in texts if text]
    if answers and _marked_answer(answers[0]):
        return Truth([_marked_answer(answer) or answer for answer in answers], answers[0])
    return Truth(answers, None)


def read_truths(rows: Sequence[TableRow], column: str, strict: bool) -> list[Truth]:
    """Each row's answers. With `strict`, a cell that could be misread is an error."""
    cells = [row.find(column) for row in rows]
    has_decimal_commas = _has_decimal_commas(cells, rows[0].delimiter)
    truths = []
    for cell, row in zip(cells, rows, strict=True):
        answers, worked, _ = read_truth(cell, row)
        if strict:
            if not answers:
                raise row.missing(column)
            if doubt := _doubt(cell, row, column) or _number_doubt(cell, row, has_decimal_commas):
                raise UsageError(f"{row.place}: the answer {cell!r:.80} {doubt}")
        if row.delimiter in (";", "\t"):  # Spreadsheets that write 3.5 as 3,5 save with these.
            answers += filter(None, map(_with_decimal_point, answers[:]))
        truths.append(Truth(list(dict.fromkeys(answers)), worked))
    return truths


def remarks_on_answers(truths: Sequence[Truth], rows: Sequence[TableRow]) -> list[str]:
    """Answers that are graded as they stand, but that the user may not have meant so."""
    answers = [(truth.answers[0], row.place) for truth, row in zip(truths, rows, strict=True)]
    remarks = []
    # A few words among numbers may be a way to write that there is no answer.
    words = [(answer, place) for answer, place in answers if not re.search(r"\d", answer)]
    if len(rows) >= 4 and 0 < len(words) <= max(1, len(rows) // 100):
        remarks.append(
            f"Only {len(words)} of the {len(rows)} answers have no digit, such as "
            f"{words[0][0]!r:.40} in {words[0][1]}."
        )
    dates = [(answer, place) for answer, place in answers if _LOCAL_DATE.fullmatch(answer)]
    if dates and rows[0].delimiter:  # A spreadsheet program rewrites a date when it saves.
        remarks.append(
            f"A reply must spell a date as the file does: {dates[0][0]!r} in {dates[0][1]}."
        )
    return remarks


def refuse_totals(rows: Sequence[TableRow], question: str | None, answer: str | None) -> None:
    """Refuse a spreadsheet's row of totals. It is known by its arithmetic, in any language.

    Its answer is the sum of the answers above it, and it asks nothing: it has a short label in
    place of a question, or it is the last of many rows.
    """
    if not (question and answer and rows[0].delimiter):
        return
    whole, section = _Sum(), _Sum()
    totals = []
    for row in rows:
        if (number := _number(row.find(answer))) is None:
            continue
        terms = max(whole.terms_in(number), section.terms_in(number))
        if terms >= 2 and _is_label(str(row.find(question)), row is rows[-1] and terms >= 4):
            totals.append(row)
            section = _Sum()
        else:
            whole, section = whole.plus(number), section.plus(number)
    if totals:
        first, *others = totals
        # All are named at once, as the later ones are not known by their sums without the first.
        places = ", ".join(row.place.rpartition(", ")[2] for row in others)
        raise UsageError(
            f"{first.place} has no question: {str(first.find(question))!r:.80} stands beside the sum "
            "of the answers above it, as a total does. Remove it. If it is a task, move it to the "
            f"top.{f' The same goes for {places}.' if others else ''}"
        )


class _Sum(NamedTuple):
    total: float = 0.0
    terms: int = 0

    def plus(self, number: float) -> "_Sum":
        return _Sum(self.total + number, self.terms + bool(number))

    def terms_in(self, number: float) -> int:
        """How many terms add up to `number`. It is 0 if they add up to something else."""
        return self.terms if math.isclose(number, self.total, rel_tol=1e-9) else 0


def _is_label(text: str, may_be_long: bool) -> bool:
    if re.search(r"[?\uff1f]|\d ?[+*] ?\d", text):
        return False
    words = re.sub(r"\(.*\)", "", text).split()
    return may_be_long or (len(words) <= 3 and not re.search(r"\d", "".join(words)))


def _marked_answer(text: str) -> str | None:
    """The final answer in a worked solution. Words after `####`, with more text below, are a heading."""
    answer = final_answer(text)
    if answer is None or as_number(answer) is not None:
        return answer
    return final_answer(_HEADING.sub("", text))


def _values(cell: Any, row: TableRow) -> list[Any]:
    parsed = structured(cell)
    if (inner := _inside_objects(parsed)) is not None:
        return inner
    is_texts = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
    if row.delimiter and is_texts:  # A CSV file has no other way to hold a list.
        return [*parsed, cell]  # The cell's own spelling always wins.
    return cell if isinstance(cell, list) else [cell]


def _inside_objects(value: Any) -> list[Any] | None:
    """The answers in the objects of Search-R1, SQuAD and TriviaQA. None for anything else."""
    answers: list[Any] = []
    for item in value if isinstance(value, list) and value else [value]:
        if not isinstance(item, dict):
            return None
        fields = {folded(name): field for name, field in item.items() if field is not None}
        if fields.keys() == {"target"}:
            parts = [fields["target"]]
        elif "answerstart" in fields or isinstance(fields.get("text"), list):
            parts = [fields.get("text")]
        elif "aliases" in fields and "value" in fields:
            parts = [fields["value"], fields["aliases"]]
        else:
            return None
        for part in parts:
            answers += part if isinstance(part, list) else [part]
    return answers


def _doubt(cell: Any, row: TableRow, column: str) -> str | None:
    """Why the cell cannot be graded against, if it cannot."""
    if is_chat(cell):
        return None
    if isinstance(cell, float) and math.isinf(cell):
        return "is what a failed calculation leaves, so the row has no answer."
    if isinstance(cell, str) and _NO_VALUE.fullmatch(cell.strip()):
        remedy = _AS_IT_STANDS.format(cell.strip())
        return f"stands for a missing value, so the row has no answer. {remedy}"
    values = [value for value in _values(cell, row) if value is not None]
    if fields := next((value for value in values if isinstance(value, dict)), None):
        return (
            f"is an object. Name its field, as in columns.answer={column}.{next(iter(fields))}, "
            "or grade it with a reward function."
        )
    is_text = any(isinstance(value, str | bytes) for value in values)
    if not is_text and len({cell_text(value, row) for value in values}) > 1:
        return (
            "could be one answer or a choice of several. Write one answer as text, and a choice as "
            "a list of texts."
        )
    if row.delimiter and _PYTHON_LIST.fullmatch(str(cell)):
        return "is a list as Python prints it. Write accepted answers as JSON, in double quotes."
    return None


def _number_doubt(cell: Any, row: TableRow, has_decimal_commas: bool) -> str | None:
    """Why a number, as a spreadsheet spelled it, could have two values."""
    if not (row.delimiter and isinstance(cell, str)):
        return None
    if _ACCOUNTANTS_NEGATIVE.fullmatch(cell):
        remedy = _AS_IT_STANDS.format(cell)
        return f"could be a negative number. If so, start it with a minus sign. {remedy}"
    if has_decimal_commas and _THOUSANDS_OR_FRACTION.fullmatch(cell):
        return "could be thousands or a fraction. Write it unmistakably."
    if has_decimal_commas and row.delimiter not in (";", "\t") and "," in cell:
        return (
            "could be a decimal number or a list. Write a number with a decimal point, and a list "
            "with a space after each comma."
        )
    return None


def _has_decimal_commas(cells: Sequence[Any], delimiter: str) -> bool:
    """Whether a column seems to come from a spreadsheet that writes 3.5 as 3,5."""
    if delimiter in ("", ";"):
        return bool(delimiter)
    texts = [cell for cell in cells if isinstance(cell, str)]
    if not any("," in text and _with_decimal_point(text) for text in texts):
        return False
    if delimiter == "\t":
        return not any(re.fullmatch(r"-?\d+\.(?!\d{3}$)\d+", text) for text in texts)
    return len(texts) > 1 and all(map(_WITH_DECIMAL_COMMA.fullmatch, texts))


def _with_decimal_point(answer: str) -> str | None:
    """`"1.234,5 kg"` -> `"1234.5 kg"`. None if it is not one number, or could be another."""
    parts = _WITH_DECIMAL_COMMA.fullmatch(answer)
    if parts is None or _THOUSANDS_OR_FRACTION.fullmatch(answer):
        return None
    number = re.sub(r"[^\d,]", "", parts["number"]).replace(",", ".")
    return parts["before"] + number + parts["after"]


def _number(cell: Any) -> float | None:
    text = str(cell).strip(" $€£¥%").replace("\u2212", "-")
    try:
        return float(_with_decimal_point(text) or text.replace(",", ""))
    except ValueError:
        return None
