"""Parquet files whose rows come back exactly as they were written.

Parquet has no empty object, and gives every row the keys of all the others. A column that would
change in that way is stored as JSON text, and the file's metadata says so. Other columns are
stored natively, so that a file of uniform rows is one that verl reads.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ragenv.errors import UsageError, check_format_version, first_line, require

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
            texts = [json.dumps(row[name]) if name in row else None for row in rows]
            columns[name] = pyarrow.array(texts, pyarrow.string())
    metadata = json.dumps({"format_version": FORMAT_VERSION, "json_columns": as_json})
    parquet.write_table(pyarrow.table(columns, metadata={_METADATA: metadata}), path)


def read_parquet(path: Path) -> list[dict[str, Any]]:
    pyarrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read()
    except (OSError, pyarrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"Cannot read {path}: {cause}") from error
    rows: list[dict[str, Any]] = table.to_pylist()
    metadata = json.loads((table.schema.metadata or {}).get(_METADATA, "{}"))
    check_format_version(metadata.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    for name in set(metadata.get("json_columns", ())) & set(table.column_names):
        for row in rows:
            if (text := row.pop(name)) is not None:
                row[name] = json.loads(text)
    return rows


def _round_trips(values: list[Any]) -> bool:
    pyarrow = require("pyarrow", "data")
    try:
        array = pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return False
    # Compared as text, since 1 == 1.0 and a change of type must count.
    same = json.dumps(array.to_pylist(), sort_keys=True) == json.dumps(values, sort_keys=True)
    return same and "struct<>" not in str(array.type)
