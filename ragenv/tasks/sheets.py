"""Reads tables that have a header: CSV, TSV and Excel workbooks. A cell's content is never rewritten."""

import csv
import datetime
import functools
import io
import itertools
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ragenv.errors import UsageError, first_line, require
from ragenv.textfiles import read_text, too_large

_ROWS_TO_SEARCH, _CHARACTERS_TO_SEARCH = 20, 1 << 16
_MARKDOWN_FENCE = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)

_Line = tuple[str, Sequence[Any]]
"""A place, such as "line 3", and the cells there."""


class Record(NamedTuple):
    place: str
    values: Any
    delimiter: str = ""


class _Header(NamedTuple):
    """A line that may be the header. The greater of two is the likelier."""

    known_names: int
    """Counted up to two, so that a later row which happens to hold more of them does not win."""
    has_several_cells: bool
    earliness: int
    """Its index, negated."""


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
    top = text[:_CHARACTERS_TO_SEARCH].split("\n")[:_ROWS_TO_SEARCH]

    def header_under(delimiter: str) -> _Header:
        readers = (csv.reader([line], delimiter=delimiter, skipinitialspace=True) for line in top)
        return _find_header(map(next, readers), known)

    delimiter = max(delimiters, key=header_under)
    lines = _tsv_lines(text, path) if delimiter == "\t" else _csv_lines(text, delimiter, path)
    remedy = f" Put quotes around a cell that holds {delimiter!r}."
    for place, values in _under_header(lines, known, path, remedy):
        yield Record(place, values, delimiter)


def read_workbook(
    path: Path, sheet_name: str | None, known: Collection[str], max_bytes: int
) -> Iterator[Record]:
    """The named sheet, or else the only one that has a `known` column. Formulas give their results."""
    openpyxl = require("openpyxl", "data")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > max_bytes:
                raise too_large(path, max_bytes)
        results, formulas = (
            openpyxl.load_workbook(
                io.BytesIO(path.read_bytes()), read_only=True, data_only=data_only
            )
            for data_only in (True, False)
        )
        sheets = {
            sheet.title: list(_sheet_lines(sheet, formulas[sheet.title], path))
            for sheet in results.worksheets
        }
    except UsageError:
        raise
    except Exception as error:  # Those of the file system, of zip and of XML, and its own.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"Cannot read {path} as a workbook: {cause}.") from error
    headers = {name: _find_header((cells for _, cells in it), known) for name, it in sheets.items()}
    names = [name for name, header in headers.items() if header.known_names] or list(sheets)
    if sheet_name is not None:
        names = [name for name in sheets if name == sheet_name]
    if len(names) != 1:
        raise UsageError(
            f"{path} has the sheets {', '.join(sheets)}. Name one, as in {path}@{next(iter(sheets))}."
        )
    for place, values in _under_header(sheets[names[0]], known, path):
        yield Record(place, values)


def _sheet_lines(sheet: Any, with_formulas: Any, path: Path) -> Iterator[_Line]:
    for each in (sheet, with_formulas):
        each.reset_dimensions()  # Some programs record a wrong size, and rows would be lost.
    rows = zip(sheet.iter_rows(), with_formulas.iter_rows(), strict=True)
    for number, (cells, sources) in enumerate(rows, start=1):
        place = f"sheet {sheet.title}, row {number}"
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UsageError(
                    f"{path}, {place}: a formula has no saved result. Open the workbook in a "
                    "spreadsheet program, and save it."
                )
        yield place, list(map(_cell_value, cells))


def _cell_value(cell: Any) -> Any:
    """A cell that shows 25% holds 0.25, unless its format only quotes that sign."""
    value = cell.value
    if isinstance(value, int | float) and "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
        return f"{100 * value:.15g}%"
    if isinstance(value, datetime.time) and not value.second:
        return f"{value.hour}:{value.minute:02d}"
    return "" if value is None else value


def _csv_lines(text: str, delimiter: str, path: Path) -> Iterator[_Line]:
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


def _tsv_lines(text: str, path: Path) -> list[_Line]:
    """Spreadsheets quote a TSV file's cells as in CSV. Scripts mostly do not, and then a quote is text."""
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


def _under_header(
    lines: Iterable[_Line], known: Collection[str], path: Path, remedy: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = ((place, list(map(_unpadded, cells))) for place, cells in lines)
    top = list(itertools.islice(lines, _ROWS_TO_SEARCH))
    if not top:
        return
    index = -_find_header((cells for _, cells in top), known).earliness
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


def _find_header(rows: Iterable[Sequence[Any]], known: Collection[str]) -> _Header:
    candidates = []
    for index, cells in enumerate(itertools.islice(rows, _ROWS_TO_SEARCH)):
        names = {folded(str(cell)[:100]) for cell in cells} - {""}
        candidates.append(_Header(min(len(names.intersection(known)), 2), len(names) > 1, -index))
    return max(candidates, default=_Header(0, False, 0))


def _unpadded(cell: Any) -> Any:
    """Spaces around a cell are padding, unless it has several lines, as code has.

    Where files were joined, a cell may also start with a byte order mark.
    """
    return (
        cell.strip().removeprefix("\ufeff") if isinstance(cell, str) and "\n" not in cell else cell
    )
