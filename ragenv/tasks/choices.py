"""Multiple-choice questions: how a row lists its choices, and which one its answer names.

The model always sees the choices under letters, whatever the dataset calls them.
"""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple, get_args

from ragenv.errors import UsageError
from ragenv.tasks.tables import TableRow, cell_text, structured

AnswerAs = Literal["label", "text", "index_from_0", "index_from_1"]

_LABELLED = re.compile(r"\(?(\w)(?:\s*[.):]\s*(.*))?", re.DOTALL)
_LETTER_IN_TEXT = re.compile(r"(?:^|,?\s+)\(?([A-Za-z]) ?[.):]\s+")


class Choice(NamedTuple):
    letter: str
    text: str
    label: str
    """What the dataset calls it. That is its letter, unless the dataset has labels of its own."""


def read_choices(row: TableRow, columns: Sequence[str]) -> list[Choice]:
    """From one column that lists them, or from one column for each. A row may have none."""
    cells = [row.find(column) for column in columns]
    while cells and cells[-1] is None:  # A question may have fewer choices than the table.
        cells.pop()
    if not cells:
        return []
    pairs = _pairs(structured(cells[0]) if len(columns) == 1 else cells)
    if pairs is None or len(pairs) > len(ascii_uppercase):
        raise UsageError(
            f"{row.place}: the choices must be a JSON list of up to 26 texts, or a text such as "
            f"'A. Oslo B. Rome'. They are {cells[0] if len(cells) == 1 else cells!r:.80}. If "
            "these are no choices, set columns.choices=false."
        )
    texts = _without_letters([cell_text(text, row).strip() for _, text in pairs])
    return [
        Choice(letter, text, letter if label is None else str(label))
        for letter, text, (label, _) in zip(ascii_uppercase, texts, pairs, strict=False)
    ]


def with_choices(question: str, choices: Sequence[Choice]) -> str:
    """The question and its choices, unless it already lists them under the same letters."""
    patterns = (rf"\b{it.letter}\s*[.):]\s*{re.escape(it.text)}" for it in choices)
    if all(it.text in question for it in choices) and all(
        re.search(pattern, question, re.IGNORECASE) for pattern in patterns
    ):
        return question
    return "\n".join([question, *(f"{choice.letter}. {choice.text}" for choice in choices)])


class Item(NamedTuple):
    """A row's choices, and its answer as the dataset gives it."""

    choices: Sequence[Choice]
    answer: str
    place: str

    def chosen(self, way: AnswerAs) -> int | None:
        """The index of the choice that the answer names, if it is read in that way."""
        if way == "text":
            texts = [choice.text for choice in self.choices]
            if self.answer in texts:
                return texts.index(self.answer)
            fits = [text.casefold() == self.answer.casefold() for text in texts]
        elif way == "label":
            parts = _LABELLED.fullmatch(self.answer)
            label, text = (parts[1], parts[2]) if parts else (self.answer, None)
            fits = [
                it.label.casefold() == label.casefold() and text in (None, "", it.text)
                for it in self.choices
            ]
        else:
            first = int(way[-1])
            numbers = map(str, range(first, first + len(self.choices)))
            fits = [number == self.answer.removesuffix(".0") for number in numbers]
        return fits.index(True) if any(fits) else None

    def accepted(self, way: AnswerAs) -> list[str]:
        """The replies that name the right choice, its letter first."""
        index = self.chosen(way)
        assert index is not None
        text = self.choices[index].text
        right = [self.choices[index].letter]
        right += [it.letter for it in self.choices if it.text == text and it.letter not in right]
        replies = [form for it in right for form in (it, f"({it})", f"{it}. {text}")]
        return replies if self._is_letter(text) else [*replies, text]

    def wrong(self, way: AnswerAs) -> list[str]:
        """The texts of the other choices."""
        accepted = self.accepted(way)
        texts = (choice.text for choice in self.choices)
        return [text for text in texts if text not in accepted and not self._is_letter(text)]

    def _is_letter(self, text: str) -> bool:
        """Whether a choice's text is also a letter, as blood type B is. The reply "B" means the letter."""
        return any(it.letter == text.strip("(). ").upper() for it in self.choices)


def way_of_answering(items: Sequence[Item], given: AnswerAs | None) -> AnswerAs:
    """The one reading of the answers that fits every row."""
    ways: tuple[AnswerAs, ...] = (given,) if given else get_args(AnswerAs)
    chosen = {way: tuple(item.chosen(way) for item in items) for way in ways}
    fitting = [way for way in ways if None not in chosen[way]]
    if not fitting:
        nearest = min(ways, key=lambda way: chosen[way].count(None))
        item = items[chosen[nearest].index(None)]
        raise UsageError(
            f"{item.place}: the answer {item.answer!r:.80} names none of the row's choices, if it is "
            f"read as {nearest}. Every answer must name one choice, and all in the same way. If "
            "these are no choices, set columns.choices=false."
        )
    has_own_labels = any(it.label != it.letter for item in items for it in item.choices)
    if "label" in fitting and has_own_labels:
        return "label"
    if len({chosen[way] for way in fitting}) > 1:
        raise UsageError(
            f"{items[0].place}: the answers could name their choices by {' or '.join(fitting)}. "
            "Choose with columns.answer_as."
        )
    return fitting[0]


def _pairs(cell: Any) -> list[tuple[Any, Any]] | None:
    """Each choice's label, if it has one, and its text. None if the cell has no known form."""
    pairs: list[tuple[Any, Any]]
    if isinstance(cell, dict) and cell.keys() == {"label", "text"}:
        labels, texts = cell["label"], cell["text"]
        if not (isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)):
            return None
        pairs = list(zip(labels, texts, strict=True))
    elif isinstance(cell, dict) and all(len(str(label)) == 1 for label in cell):
        pairs = sorted((label, text) for label, text in cell.items() if text is not None)
    elif isinstance(cell, list):
        pairs = [
            (it.get("label"), it.get("text")) if isinstance(it, dict) else (None, it) for it in cell
        ]
    elif isinstance(cell, str):  # "A) Oslo B) Rome"
        start, *parts = _LETTER_IN_TEXT.split(cell.strip())
        letters = "".join(parts[::2]).upper()
        if start or len(letters) < 2 or not ascii_uppercase.startswith(letters):
            return None
        pairs = list(zip(letters, parts[1::2], strict=True))
    else:
        return None
    is_text = (text is not None and not isinstance(text, list | dict) for _, text in pairs)
    return pairs if all(is_text) else None


def _without_letters(texts: list[str]) -> list[str]:
    """`["A) 21", "B) 22"]` -> `["21", "22"]`."""
    bare = []
    for letter, text in zip(ascii_uppercase, texts, strict=False):
        parts = _LABELLED.fullmatch(text)
        if not parts or parts[1].upper() != letter or not parts[2]:
            return texts
        bare.append(parts[2])
    return bare
