"""Reads a dataset as rows that know where they came from."""

import csv
import functools
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ragenv.errors import UsageError, first_line, require
from ragenv.tasks import hub
from ragenv.tasks.parquet import read_parquet
from ragenv.textfiles import read_text

MAX_BYTES = 4 << 30

_HUB_NAME = re.compile(r"(?P<path>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.+\[\]:%-]+))?")
_TITLE_ROWS = 10
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()/-]{0,40}")
_VALUE_START = re.compile(r"[^\s\ufeff]")  # Joined files keep their byte order marks.


@dataclass(frozen=True, slots=True)
class TableRow:
    values: Mapping[str, Any]
    place: str
    """The file and the line or row, for errors."""

    def find(self, *columns: str) -> Any:
        """The first of these columns that has a value. `a.b` looks inside `a`; case is ignored."""
        for column in columns:
            value: Any = self.values
            keys = [column] if column in self.values else column.split(".")
            for key in keys:
                value = _lookup(structured(value), key)
            is_blank = isinstance(value, str) and not value.strip()
            if value is not None and not is_blank:
                return value
        return None

    def missing(self, what: str, remedy: str = "") -> UsageError:
        columns = ", ".join(self.values)
        return UsageError(f"{self.place} has no {what}. Its columns: {columns}.{remedy}")


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    rows: tuple[TableRow, ...]


def structured(value: Any) -> Any:
    """A list or an object that was stored as JSON text, as in a CSV cell; else `value` itself."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def read_table(name: str) -> Table:
    """A file, an `hf://` file, or `owner/name[:config][@split]` on the hub. Readings are cached."""
    path = Path(name).expanduser()
    stamp = (str(path.resolve()), path.stat().st_mtime_ns) if path.exists() else None
    return _read_table(name, stamp)


@functools.lru_cache(maxsize=8)
def _read_table(name: str, stamp: object) -> Table:
    """`stamp` is only part of the cache's key, so that a changed file is read again."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in _READERS:
        path = hub.local_file(name)
        assert path is not None
        records = _READERS[suffix](path)
    elif Path(name).expanduser().is_file():
        raise UsageError(f"{name} must end in one of {', '.join(_READERS)}, with or without .gz.")
    else:
        records = _library_dataset(name)
    rows = []
    for place, values in records:
        if not isinstance(values, dict):
            raise UsageError(f"{name}, {place} is not an object with named fields.")
        if any(value not in (None, "") for value in values.values()):
            rows.append(TableRow(values, f"{name}, {place}"))
    if not rows:
        raise UsageError(f"{name} has no rows.")
    return Table(name, tuple(rows))


_Records = Iterator[tuple[str, Any]]  # Each with its place, such as "line 3".


def _numbered(records: Any) -> _Records:
    return ((f"row {number}", record) for number, record in enumerate(records, start=1))


def _read_json(path: Path) -> _Records:
    """JSON Lines, a list of objects, or an object that holds one list of them."""
    text = read_text(path, MAX_BYTES)
    decoder = json.JSONDecoder()
    values: list[tuple[str, Any]] = []
    end = 0
    line = 1
    while match := _VALUE_START.search(text, end):
        line += text.count("\n", end, match.start())
        try:
            value, end = decoder.raw_decode(text, match.start())
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
            if not values:  # One document may span the file, so name the very line of the mistake.
                line = getattr(error, "lineno", line)
            raise UsageError(f"{path}, line {line} is not JSON: {cause}.") from None
        values.append((f"line {line}", value))
        line += text.count("\n", match.start(), end)
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, dict):
            whole = whole.get("data", whole.get("rows"))
        if isinstance(whole, list):
            return _numbered(whole)
    return iter(values)


def _read_csv(path: Path) -> _Records:
    text = read_text(path, MAX_BYTES)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = ",;\t|"
    if declared := re.match(r"sep=(.)\n", text):  # Excel's way to name the delimiter.
        delimiters = declared[1]
        text = "\n" + text[declared.end() :]
    layouts = [_layout(text, delimiter) for delimiter in delimiters]
    # The delimiter that gives the most columns wins, and among those the one with the first header.
    delimiter, _, header_index = max(layouts, key=lambda it: (it.columns, -it.header_index))
    header: list[str] = []
    for index, (line, cells) in enumerate(_csv_records(text, delimiter, path)):
        if index == header_index:
            header = cells
            names = [name for name in header if name]
            if len(set(names)) < len(names):
                raise UsageError(f"{path}, line {line}: two columns have the same name.")
        elif header:
            if delimiter == ";":
                cells = [_with_decimal_point(cell, f"{path}, line {line}") for cell in cells]
            if any(cells[len(header) :]):
                raise UsageError(
                    f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                    f"Put quotes around a cell that holds {delimiter!r}."
                )
            if cells != header:  # Joined files repeat their header.
                pairs = zip(header, cells, strict=False)
                yield f"line {line}", {name: cell for name, cell in pairs if name}


def _csv_records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line that each record starts on, and its stripped cells."""
    is_tsv = delimiter == "\t"
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=not is_tsv, strict=not is_tsv
    )
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        message = f"{path}, line {line}: a quote is not closed properly ({error})."
        raise UsageError(message) from None


def _with_decimal_point(cell: str, place: str) -> str:
    """`"1.234,5"` -> `"1234.5"`. Spreadsheets that save with semicolons use a decimal comma."""
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", cell):
        raise UsageError(
            f"{place}: {cell} could be thousands or a fraction. Write it unmistakably."
        )
    if re.fullmatch(r"-?(\d+|\d{1,3}([. \u00a0\u202f]\d{3})+)(,\d+)?", cell) and cell[:2] != "0.":
        return re.sub(r"[^\d,-]", "", cell).replace(",", ".")
    return cell


class _Layout(NamedTuple):
    delimiter: str
    columns: int
    header_index: int


def _layout(text: str, delimiter: str) -> _Layout:
    """The header is the first record with several cells that all read as column names."""
    records = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for index, cells in zip(range(_TITLE_ROWS), records, strict=False):
        names = [cell.strip() for cell in cells if cell.strip()]
        if len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names)):
            return _Layout(delimiter, len(names), index)
    return _Layout(delimiter, columns=0, header_index=0)


def _library_dataset(name: str) -> _Records:
    """Through the `datasets` library: a name on the hub, or a folder."""
    parts = _HUB_NAME.fullmatch(name)
    folder = Path(parts["path"]).expanduser() if parts else Path()
    if parts is None or not (folder.is_dir() or re.fullmatch(r"\w[\w.-]*/[\w.-]+", parts["path"])):
        raise UsageError(f"'{name}' is neither a file nor a hub name such as openai/gsm8k:main.")
    datasets = require("datasets", "data")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each load, local ones too.
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(str(folder))
            loaded = loaded[parts["split"]] if parts["split"] else loaded
        else:
            source = str(folder) if folder.is_dir() else parts["path"]
            loaded = datasets.load_dataset(source, parts["config"], split=parts["split"])
    except Exception as error:  # Its own errors, the hub client's and pyarrow's.
        raise UsageError(f"Cannot load the dataset '{name}': {first_line(error)}") from error
    if isinstance(loaded, dict):
        if len(loaded) > 1:
            raise UsageError(f"{name} has the splits {', '.join(loaded)}. Add one, as in @train.")
        [loaded] = loaded.values()
    return _numbered(loaded.to_list())


def _lookup(value: Any, key: str) -> Any:
    if not isinstance(value, Mapping):
        return None
    if key in value:
        return value[key]
    return next((item for name, item in value.items() if _folded(name) == _folded(key)), None)


@functools.lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).lower()


_READERS = {
    ".parquet": lambda path: _numbered(read_parquet(path)),
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
}
