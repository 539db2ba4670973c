"""Reads a table from an Excel workbook. A formula gives its saved result."""

import datetime
import io
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ragenv.errors import UsageError, first_line, require
from ragenv.files.text import too_large
from ragenv.tasks.sheets import ROWS_TO_SEARCH, Line, Record, Shown, find_header, under_header

_DELIMITER = "\t"  # Text in a cell is read as it is in a TSV file.
_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')
_DIGITS = re.compile(r"[0#?](?:[0#?,]*[0#?])?(?:\.(?P<decimals>[0#?]*))?(?P<thousands>,*)")


def read_workbook(
    path: Path, sheet_name: str | None, known: Collection[str], max_bytes: int
) -> Iterator[Record]:
    """The named sheet, or else the only one that has a `known` column."""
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
        for sheet in (*results.worksheets, *formulas.worksheets):
            sheet.reset_dimensions()  # Some programs record a wrong size, and rows would be lost.
        tops = {
            sheet.title: list(sheet.iter_rows(max_row=ROWS_TO_SEARCH, values_only=True))
            for sheet in results.worksheets
        }
        name = _chosen_sheet(tops, sheet_name, known, path)
        header = tops[name][find_header(tops[name], known).position] if tops[name] else ()
        columns = [index for index, cell in enumerate(header) if cell is not None]
        lines = list(_lines(results[name], formulas[name], columns, path))
    except UsageError:
        raise
    except Exception as error:  # Those of the file system, of zip and of XML, and its own.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"Cannot read {path} as a workbook: {cause}.") from error
    for place, values in under_header(lines, known, path):
        yield Record(place, values, _DELIMITER)


def _chosen_sheet(
    tops: dict[str, list[Sequence[Any]]], wanted: str | None, known: Collection[str], path: Path
) -> str:
    names = [name for name, top in tops.items() if find_header(top, known).known_names] or [*tops]
    if wanted is not None:
        names = [name for name in tops if name == wanted]
    if len(names) != 1:
        raise UsageError(
            f"{path} has the sheets {', '.join(tops)}. Name one, as in {path}@{next(iter(tops))}."
        )
    return names[0]


def _lines(sheet: Any, with_formulas: Any, columns: Sequence[int], path: Path) -> Iterator[Line]:
    """Only `columns` are looked at, since a row has a cell wherever it was once formatted."""
    width = max(columns, default=0) + 1
    rows = zip(
        sheet.iter_rows(max_col=width),
        with_formulas.iter_rows(max_col=width, values_only=True),
        strict=True,
    )
    for number, (cells, sources) in enumerate(rows, start=1):
        if sources.count(None) == width:
            continue
        place = f"sheet {sheet.title}, row {number}"
        for index in columns:
            cell = cells[index]
            if sources[index] is not None and cell.value is None and cell.data_type == "n":
                raise UsageError(
                    f"{path}, {place}: a formula has no saved result. Open the workbook in a "
                    "spreadsheet program, and save it."
                )
        yield place, [_value(cells[index]) for index in columns]


def _value(cell: Any) -> Any:
    """What the cell holds. That is a `Shown` if the cell shows something else."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):  # Excel stores a carriage return as _x000D_.
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    code = _LITERALS.sub("", cell.number_format.split(";")[0])
    if isinstance(value, datetime.timedelta):
        return Shown(value, "that duration in another form")
    if isinstance(value, datetime.time) and not re.fullmatch(r"(?i)hh?:mm(?::ss)?", code):
        return Shown(value, "that time in another form")  # As 3:30 PM does for 15:30.
    if isinstance(value, datetime.time) and not value.second:
        return f"{value.hour}:{value.minute:02d}"
    if isinstance(value, datetime.datetime) and not {"y", "d"} <= set(code.lower()):
        return Shown(value, "only a part of that date")  # As when 1/2 became 2-Jan.
    if type(value) not in (int, float):
        return value
    # A cell that shows 25% holds 0.25.
    number, sign = (100 * value, "%") if "%" in code else (value, "")
    digits = f"{number:.15g}"
    held = digits + sign if sign else value
    if (shown := _rounded(number, code)) is not None and float(shown) != float(digits):
        return Shown(held, shown + sign)
    return held


def _rounded(number: float, code: str) -> str | None:
    """The digits that a number format shows. None if it has no fixed number of them."""
    digits = _DIGITS.search(code)
    if digits is None or "/" in code:
        return None
    notation = "e" if re.search(r"[eE][-+]", code) else "f"
    scaled = number / 1000 ** len(digits["thousands"])
    return f"{scaled:.{len(digits['decimals'] or '')}{notation}}"
