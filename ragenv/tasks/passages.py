"""Puts the passages that a question is about into its prompt."""

from collections.abc import Sequence
from typing import Any

from ragenv.errors import UsageError
from ragenv.tasks.sheets import folded
from ragenv.tasks.tables import TableRow, cell_text, structured

_INPUT, _STARTER_CODE = folded("input"), folded("starter_code")
# An object's other fields stay out of the prompt: they often mark the passage that has the answer.
_TEXT_FIELDS = (
    "text", "contents", "content", "sentences", "paragraph_text", "passage_text", "contexts",
)  # fmt: skip


def with_context(question: str, row: TableRow, columns: Sequence[str], is_chat: bool) -> str:
    """Passages come before the question. Alpaca's `input` and starter code come after it."""
    before: list[str] = []
    after: list[str] = []
    for column in columns:
        if (cell := row.find(column)) is None:
            continue
        if folded(column) == _INPUT:
            text = cell_text(cell, row)
            if not (is_chat and text.strip() in question) and text.strip() != question.strip():
                after.append(text)
        elif (text := _passage_text(cell, row, column)).strip() not in question:
            (after if folded(column) == _STARTER_CODE else before).append(text)
    return "\n\n".join([*before, "\n".join([question, *after])])


def remarks_on_passages(rows: Sequence[TableRow], columns: Sequence[str]) -> list[str]:
    """Says if some rows lack the passage that the others have."""
    passages = [column for column in columns if folded(column) not in (_INPUT, _STARTER_CODE)]
    bare = [row for row in rows if row.find(*passages) is None] if passages else []
    if not bare:
        return []
    return [f"There is no passage in {len(bare)} of the {len(rows)} rows, such as {bare[0].place}."]


def _passage_text(cell: Any, row: TableRow, column: str) -> str:
    """A text, a list of passages, a passage with its title, or a table as a list of lists."""
    value = structured(cell)
    if isinstance(cell, str) and not _has_text_field(value):
        return cell  # It may be JSON that the question is about.
    if isinstance(value, list):
        if len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], list):
            return _titled(value[0], value[1], row)
        if all(isinstance(item, list) and not _has_list(item) for item in value):
            return "\n".join(" | ".join(cell_text(it, row) for it in line) for line in value)
        return "\n\n".join(_passage_text(item, row, column) for item in value if item is not None)
    if not isinstance(value, dict):
        return cell_text(value, row)
    text = next((value[name] for name in _TEXT_FIELDS if value.get(name) is not None), None)
    if text is None:
        raise UsageError(
            f"{row.place}: {column} is an object with the fields {', '.join(value)}. Name the one "
            f"to show, as in columns.context={column}.FIELD, or set columns.context=false."
        )
    title = value.get("title")
    if isinstance(title, list) and isinstance(text, list) and len(title) == len(text):
        return "\n\n".join(_titled(*passage, row) for passage in zip(title, text, strict=True))
    return _titled(title, text, row)


def _titled(title: Any, text: Any, row: TableRow) -> str:
    """`text` may be a list of sentences."""
    sentences = text if isinstance(text, list) else [text]
    body = " ".join(cell_text(sentence, row).strip() for sentence in sentences)
    return f"{title}: {body}" if title else body


def _has_text_field(value: Any) -> bool:
    """Whether JSON text, as in a CSV cell, holds a list of passages as objects."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(name in first for name in _TEXT_FIELDS)


def _has_list(items: Sequence[Any]) -> bool:
    return any(isinstance(item, list) for item in items)
