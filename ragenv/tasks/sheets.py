"""Reads CSV and TSV files, and finds a table's header. A cell's content is never rewritten."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ragenv.errors import UsageError
from ragenv.files.text import read_text

ROWS_TO_SEARCH, _CHARACTERS_TO_SEARCH = 20, 1 << 16
_MARKDOWN_FENCE = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)

Line = tuple[str, Sequence[Any]]
"""A place, such as "line 3", and the cells there."""


class Record(NamedTuple):
    place: str
    values: Any
    delimiter: str = ""


class Shown(NamedTuple):
    """A workbook's cell that shows something other than it holds, such as 0.33 for a third."""

    holds: Any
    shows: str


class _Header(NamedTuple):
    """A line that may be the header. The greater of two is the likelier."""

    known_names: int
    """Counted up to two, so that a later row which happens to hold more of them does not win."""
    has_several_cells: bool
    earliness: int
    """Its index, negated."""

    @property
    def position(self) -> int:
        return -self.earliness


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A column's name, in the form in which names are compared."""
    return re.sub(r"[\s_-]+", "", name).lower()


def read_csv(path: Path, known: Collection[str], max_bytes: int) -> Iterator[Record]:
    """The delimiter and the header are those that show the most of the `known` column names."""
    text = read_text(path, max_bytes)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if fenced := _MARKDOWN_FENCE.fullmatch(text):  # As copied from a chat.
        text = fenced[1]
    delimiters = ",;\t|"
    if declared := re.match(r"sep=(.)\n", text):  # Excel's way to name the delimiter.
        delimiters = declared[1]
        text = "\n" + text[declared.end() :]
    top = text[:_CHARACTERS_TO_SEARCH].split("\n")[:ROWS_TO_SEARCH]

    def header_under(delimiter: str) -> _Header:
        readers = (csv.reader([line], delimiter=delimiter, skipinitialspace=True) for line in top)
        return find_header(map(next, readers), known)

    delimiter = max(delimiters, key=header_under)
    lines = _tsv_lines(text, path) if delimiter == "\t" else _csv_lines(text, delimiter, path)
    remedy = f" Put quotes around a cell that holds {delimiter!r}."
    for place, values in under_header(lines, known, path, remedy):
        yield Record(place, values, delimiter)


def _csv_lines(text: str, delimiter: str, path: Path) -> Iterator[Line]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True
    )
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        message = f"{path}, line {line}: a quote is not closed properly ({error})."
        raise UsageError(message) from None


def _tsv_lines(text: str, path: Path) -> list[Line]:
    """Read with CSV's quoting, as spreadsheets write it. If that fails, a quote is plain text."""
    try:
        lines = list(_csv_lines(text, "\t", path))
    except UsageError:
        return [(f"line {n}", line.split("\t")) for n, line in enumerate(text.split("\n"), start=1)]
    for place, cells in lines:
        if any(re.match(r"[^\n]*\t[^\n]*\n", cell) for cell in cells):
            raise UsageError(
                f"{path}, {place}: a quote opens here and closes some rows later, so this is either "
                "one cell or several rows. Save the table as CSV or JSONL."
            )
    return lines


def under_header(
    lines: Iterable[Line], known: Collection[str], path: Path, remedy: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = ((place, list(map(_unpadded, cells))) for place, cells in lines)
    top = list(itertools.islice(lines, ROWS_TO_SEARCH))
    if not top:
        return
    index = find_header((cells for _, cells in top), known).position
    header_place, header = top[index][0], list(map(str, top[index][1]))
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise UsageError(f"{path}, {header_place}: two columns have the same name.")
    for place, cells in itertools.chain(top[index + 1 :], lines):
        if remedy and any(cells[len(header) :]):
            raise UsageError(
                f"{path}, {place} has {len(cells)} cells, but the header has {len(header)}.{remedy}"
            )
        if cells != header:  # Joined files repeat their header.
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def find_header(rows: Iterable[Sequence[Any]], known: Collection[str]) -> _Header:
    candidates = []
    for index, cells in enumerate(itertools.islice(rows, ROWS_TO_SEARCH)):
        names = {folded(str(cell)[:100]) for cell in cells if cell is not None} - {""}
        candidates.append(_Header(min(len(names.intersection(known)), 2), len(names) > 1, -index))
    return max(candidates, default=_Header(0, False, 0))


def _unpadded(cell: Any) -> Any:
    """Spaces around a cell are padding, unless it has several lines, as code has.

    Where files were joined, a cell may also start with a byte order mark.
    """
    return cell.strip().removeprefix("\ufeff") if type(cell) is str and "\n" not in cell else cell
