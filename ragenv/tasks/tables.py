"""Reads a dataset as rows that know where they came from."""

import datetime
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from ragenv.errors import UsageError, first_line, require
from ragenv.files.text import read_text
from ragenv.tasks import hub
from ragenv.tasks.parquet import read_parquet, rows_of
from ragenv.tasks.sheets import Record, Shown, folded, read_csv
from ragenv.tasks.workbooks import read_workbook

MAX_BYTES = 4 << 30

_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx")
_HUB_NAME = re.compile(r"(?P<path>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.+\[\]:%-]+))?")
_SHEET_NAME = re.compile(r"(?i)(?<=\.xlsx)@")
_VALUE_START = re.compile(r"[^\s\ufeff]")  # Joined files keep their byte order marks.


@dataclass(frozen=True, slots=True)
class TableRow:
    values: Mapping[str, Any]
    place: str
    """The file and the line or row, for errors."""
    delimiter: str = ""
    """What stands between the cells of a spreadsheet. It hints at how numbers are written."""
    shown: Mapping[str, str] = field(default_factory=dict)
    """What a workbook's cells show, by folded column name, where that is not what they hold."""
    folders: tuple[Path, ...] = ()
    """Where the files that the row names may lie. A relative path starts from the first."""

    def find(self, *columns: str) -> Any:
        """The first of these columns that has a value. `a.b` looks inside `a`; case is ignored."""
        for column in columns:
            value: Any = self.values
            keys = [column] if column in self.values else column.split(".")
            for key in keys:
                value = _lookup(structured(value), key)
            is_blank = isinstance(value, str) and not value.strip()
            is_nan = isinstance(value, float) and math.isnan(value)  # pandas' blank cell.
            if value is not None and not is_blank and not is_nan:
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


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def cell_text(value: Any, row: TableRow) -> str:
    """A value from `row` as a person would write it: `7.0` gives `"7"`, and a day has no time."""
    if isinstance(value, float) and value.is_integer():
        return str(int(Decimal(repr(value))))  # 1e23 is not 99999999999999991611392.
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda item: cell_text(item, row))
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        raise UsageError(f"{row.place}: {value!r:.80} is not valid UTF-8.") from None


def read_table(name: str, columns: Iterable[str] = ()) -> Table:
    """A file, an `hf://` file, or `owner/name[:config][@split]` on the hub. Readings are cached.

    `columns` are the names that the caller looks for. They tell a table's header from its title.
    """
    path = Path(_SHEET_NAME.split(name)[0]).expanduser()
    stamp = (str(path.resolve()), path.stat().st_mtime_ns) if path.exists() else None
    known = frozenset(folded(part) for column in columns for part in (column, column.split(".")[0]))
    try:
        return _read_table(name, known, stamp)
    except MemoryError:
        raise UsageError(f"{name} does not fit in memory. Use a part of it.") from None


@functools.lru_cache(maxsize=8)
def _read_table(name: str, known: frozenset[str], stamp: object) -> Table:
    """`stamp` is only part of the cache's key, so that a changed file is read again."""
    rows = []
    records, folders = _records(name, known)
    for place, values, delimiter in records:
        if not isinstance(values, dict):
            raise UsageError(f"{name}, {place} is not an object with named fields.")
        if any(value not in (None, "") for value in values.values()):
            cells = {key: cell for key, cell in values.items() if isinstance(cell, Shown)}
            values |= {key: cell.holds for key, cell in cells.items()}
            shown = {folded(key): cell.shows for key, cell in cells.items()}
            rows.append(TableRow(values, f"{name}, {place}", delimiter, shown, folders))
    if not rows:
        raise UsageError(f"{name} has no rows.")
    return Table(name, tuple(rows))


def _records(name: str, known: frozenset[str]) -> tuple[Iterator[Record], tuple[Path, ...]]:
    """The rows, and their `TableRow.folders`."""
    file, *sheet = _SHEET_NAME.split(name, maxsplit=1)
    suffix = Path(file.lower().removesuffix(".gz")).suffix
    if suffix not in _SUFFIXES:
        if Path(name).expanduser().is_file():
            raise UsageError(f"{name} must end in one of {', '.join(_SUFFIXES)}.")
        return _library_dataset(name)
    path = hub.local_file(file)
    assert path is not None
    if suffix == ".parquet":
        records = _numbered(read_parquet(path))
    elif suffix == ".xlsx":
        records = read_workbook(path, sheet[0] if sheet else None, known, MAX_BYTES)
    elif suffix in (".csv", ".tsv"):
        records = read_csv(path, known, MAX_BYTES)
    else:
        records = _read_json(path, known)
    return records, hub.with_blobs(path.parent.absolute())


def _numbered(records: Iterable[Any]) -> Iterator[Record]:
    return (Record(f"row {number}", record) for number, record in enumerate(records, start=1))


def _read_json(path: Path, known: frozenset[str]) -> Iterator[Record]:
    """JSON Lines, a list of objects, or an object that holds one list of them."""
    text = read_text(path, MAX_BYTES)
    decoder = json.JSONDecoder()
    values: list[Record] = []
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
        values.append(Record(f"line {line}", value))
        line += text.count("\n", match.start(), end)
    if len(values) == 1:
        whole = values[0].values
        rows = _wrapped_rows(whole, known) if isinstance(whole, dict) else whole
        if isinstance(rows, list):
            return _numbered(each for row in rows for each in _squad_questions(row) or [row])
    return iter(values)


def _wrapped_rows(whole: dict[str, Any], known: frozenset[str]) -> list[Any] | None:
    """The rows in a file's only object. None if that object is itself the only row."""

    def has_known_column(value: Any) -> bool:
        return isinstance(value, dict) and not known.isdisjoint(map(folded, value))

    lists = {
        folded(name): value
        for name, value in whole.items()
        if isinstance(value, list) and all(isinstance(item, dict) for item in value)
    }
    if (usual := lists.get("data", lists.get("rows"))) is not None:
        return usual
    tables = [rows for rows in lists.values() if rows and has_known_column(rows[0])]
    return tables[0] if len(tables) == 1 and not has_known_column(whole) else None


def _squad_questions(article: Any) -> list[Any]:
    """SQuAD's own files have a row for each article, with the questions inside its paragraphs."""
    try:
        return [
            {"title": article.get("title"), "context": paragraph["context"], **question}
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        return []


def _library_dataset(name: str) -> tuple[Iterator[Record], tuple[Path, ...]]:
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
    home = hub.with_blobs(folder.absolute()) if folder.is_dir() else (hub.cache_of(parts["path"]),)
    return _numbered(rows_of(loaded.with_format("arrow")[:])), home


def _lookup(value: Any, key: str) -> Any:
    if isinstance(value, list):  # `answers.text` gives the text of each of the answers.
        found = [_lookup(item, key) for item in value if isinstance(item, Mapping)]
        return [item for item in found if item is not None] or None
    if not isinstance(value, Mapping):
        return None
    if key in value:
        return value[key]
    return next((item for name, item in value.items() if folded(name) == folded(key)), None)
