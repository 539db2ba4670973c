"""Parquet files whose rows come back exactly as they were written.

Parquet has no empty object, and gives every row the keys of all the others. A column that would
change in that way is stored as JSON text, and the file's metadata says so. Other columns are
stored natively, so that a file of uniform rows is one that verl reads.
"""

import base64
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ragenv.errors import UsageError, check_format_version, first_line, require
from ragenv.files.text import replacing

FORMAT_VERSION = 1

_METADATA = b"ragenv"


def write_parquet(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    pyarrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    columns = {}
    as_json = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        if all(name in row for row in rows) and _round_trips(values):
            columns[name] = pyarrow.array(values)
        else:
            as_json.append(name)
            texts = [as_json_text(row[name]) if name in row else None for row in rows]
            columns[name] = pyarrow.array(texts, pyarrow.string())
    metadata = json.dumps({"format_version": FORMAT_VERSION, "json_columns": as_json})
    with replacing(path) as draft:
        parquet.write_table(pyarrow.table(columns, metadata={_METADATA: metadata}), draft)


def as_json_text(value: Any) -> str:
    """JSON in which bytes, such as those of an image's file, are in base64."""
    return json.dumps(value, default=lambda data: base64.b64encode(data).decode())


def read_parquet(path: Path) -> list[dict[str, Any]]:
    pyarrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read()
    except (OSError, pyarrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"Cannot read {path}: {cause}") from error
    rows = rows_of(table)
    metadata = json.loads((table.schema.metadata or {}).get(_METADATA, "{}"))
    check_format_version(metadata.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    for name in set(metadata.get("json_columns", ())) & set(table.column_names):
        for row in rows:
            if (text := row.pop(name)) is not None:
                row[name] = json.loads(text)
    return rows


def rows_of(table: Any) -> list[dict[str, Any]]:
    """An Arrow table's rows, with each value as it was written: a float32 of 0.1 gives 0.1."""
    rows: list[dict[str, Any]] = table.to_pylist()
    for column in table.schema:
        if re.search(r"float|map<", str(column.type)):  # A float64 is called a double.
            for row in rows:
                row[column.name] = _as_written(row[column.name], column.type)
    return rows


def _as_written(value: Any, kind: Any) -> Any:
    types = require("pyarrow", "data").types
    if value is None:
        return None
    if types.is_dictionary(kind):
        return _as_written(value, kind.value_type)
    if types.is_float32(kind) or types.is_float16(kind):
        if value.is_integer() and abs(value) < 1e10:  # Such as 2**27, which is stored exactly.
            return value
        narrow = np.float32 if types.is_float32(kind) else np.float16
        return float(str(narrow(value)))  # The shortest decimal that gives the same bits.
    if types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if types.is_struct(kind):
        return {field.name: _as_written(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _round_trips(values: list[Any]) -> bool:
    pyarrow = require("pyarrow", "data")
    try:
        array = pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return False
    # Compared as text, since 1 == 1.0 and a change of type must count.
    as_text = functools.partial(json.dumps, sort_keys=True, default=hash)
    return as_text(array.to_pylist()) == as_text(values) and "struct<>" not in str(array.type)
