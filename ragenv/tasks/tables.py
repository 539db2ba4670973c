"""Reads a dataset as rows that know where they came from."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragenv.errors import UsageError, first_line, require
from ragenv.tasks import hub
from ragenv.tasks.parquet import read_parquet
from ragenv.textfiles import read_text

MAX_BYTES = 4 << 30

_HUB_NAME = re.compile(r"(?P<path>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.+\[\]:%-]+))?")
_TITLE_ROWS = 10


@dataclass(frozen=True, slots=True)
class TableRow:
    values: Mapping[str, Any]
    place: str
    """The file and the line or row, for errors."""

    def find(self, *columns: str) -> Any:
        """The first of these columns that has a value. `a.b` looks inside `a`; case is ignored."""
        for column in columns:
            value: Any = self.values
            for key in [column] if column in self.values else column.split("."):
                value = _lookup(structured(value), key)
            if value is not None and not (isinstance(value, str) and not value.strip()):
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


_Records = Iterator[tuple[str, Any]]


def _numbered(records: Any) -> _Records:
    return ((f"row {number}", record) for number, record in enumerate(records, start=1))


def _json(path: Path) -> _Records:
    """JSON Lines, a list of objects, or an object that holds one list of them."""
    text = read_text(path, MAX_BYTES)
    decoder, at, line = json.JSONDecoder(), 0, 1
    values: list[tuple[str, Any]] = []
    while start := re.compile(r"[^\s\ufeff]").search(text, at):  # Joined files keep their marks.
        line += text.count("\n", at, start.start())
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}" if isinstance(error, json.JSONDecodeError) else first_line(error)
            line = line if values else getattr(error, "lineno", line)
            raise UsageError(f"{path}, line {line} is not JSON: {cause}.") from None
        values.append((f"line {line}", value))
        line += text.count("\n", start.start(), at)
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, dict):
            whole = whole.get("data", whole.get("rows"))
        if isinstance(whole, list):
            return _numbered(whole)
    return iter(values)


def _csv(path: Path) -> _Records:
    text = read_text(path, MAX_BYTES)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declared := re.match(r"sep=(.)\n", text):
        text, delimiters = "\n" + text[declared.end() :], declared[1]
    else:
        delimiters = ",;\t|"
    delimiter, header_at = max(
        ((each, _header(text, each)) for each in delimiters), key=lambda found: found[1]
    )
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        skipinitialspace=delimiter != "\t",
        strict=delimiter != "\t",
    )
    header: list[str] = []
    line = 1
    for number in itertools.count():
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {line}: a quote is not closed properly ({error})."
            ) from None
        if delimiter == ";" and header:
            cells = [_continental(cell.strip(), f"{path}, line {line}") for cell in cells]
        if number == -header_at[1]:
            header = [cell.strip() for cell in cells]
            if len(set(filter(None, header))) < len(list(filter(None, header))):
                raise UsageError(f"{path}, line {line}: two columns have the same name.")
        elif header and any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        elif header and [cell.strip() for cell in cells] != header:
            pairs = zip(header, cells, strict=False)
            yield f"line {line}", {name: cell.strip() for name, cell in pairs if name}
        line = reader.line_num + 1


def _continental(cell: str, place: str) -> str:
    """Files with semicolons come from where the comma is the decimal mark."""
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", cell):
        raise UsageError(
            f"{place}: {cell} could be thousands or a fraction. Write it unmistakably."
        )
    if re.fullmatch(r"-?(\d+|\d{1,3}([. \u00a0\u202f]\d{3})+)(,\d+)?", cell) and cell[:2] != "0.":
        return re.sub(r"[^\d,-]", "", cell).replace(",", ".")
    return cell


def _header(text: str, delimiter: str) -> tuple[int, int]:
    """The first record with several cells that read as names: their count, and minus its index."""
    records = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for number, cells in zip(range(_TITLE_ROWS), records, strict=False):
        names = [cell.strip() for cell in cells if cell.strip()]
        if len(names) > 1 and all(re.fullmatch(r"[^\W\d][\w .()/-]{0,40}", name) for name in names):
            return len(names), -number
    return 0, 0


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
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
}
