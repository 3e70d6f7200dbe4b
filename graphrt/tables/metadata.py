"""Parquet's notes on a table. pandas keeps its index and its own types there."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

# Spark, Avro and others would trust their own copy of the schema, and so miss the results.
_OTHERS_SCHEMAS = re.compile(rb"schema|spark|thrift|proto|writer\.model", re.IGNORECASE)
_UNNAMED_INDEX = "__index_level_0__"
_NULLABLE = {"bool": "boolean"} | {
    f"{kind}{bits}".lower(): f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)
}


def range_index(schema: Any, rows: int) -> tuple[str | None, range] | None:
    """The name and values of an index that pandas stored as a range, and not as a column."""
    with suppress(KeyError, TypeError, ValueError):
        (index,) = _pandas(schema)["index_columns"]
        if len(values := range(index["start"], index["stop"], index["step"])) == rows:
            return index["name"], values
    return None


def with_index(arrow: Any, part: Any, name: str | None, values: range) -> Any:
    """A record batch with its part of a range index as a column, which stays with each row."""
    field = _UNNAMED_INDEX if name is None or name in part.schema.names else str(name)
    pandas = _pandas(part.schema)
    pandas["index_columns"] = [field]
    types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
    pandas["columns"].append({"name": name, "field_name": field} | types)
    notes = part.schema.metadata | {b"pandas": json.dumps(pandas)}
    return part.append_column(field, arrow.array(values, "int64")).replace_schema_metadata(notes)


def carried(sources: Sequence[Any], written: Any, names: Mapping[str, str]) -> dict[bytes, bytes]:
    """The notes of the schemas `sources`, for one in which their columns have new `names`."""
    notes = {
        key: value
        for source in reversed(sources)
        for key, value in (source.metadata or {}).items()
        if key != b"pandas" and not _OTHERS_SCHEMAS.search(key)
    }
    if described := [(source, pandas) for source in sources if (pandas := _pandas(source))]:
        pandas = _merged(described, written, names)
        old_names = {new: old for old, new in names.items()}
        for column in pandas["columns"]:
            if not _is_alike_in_all(old_names.get(column["field_name"]), sources):
                # Another file may leave gaps, for which pandas would make floats of NumPy's type.
                kind = str(column.get("numpy_type"))
                column["numpy_type"] = _NULLABLE.get(kind, kind)
        notes[b"pandas"] = json.dumps(pandas).encode()
    return notes


def _is_alike_in_all(name: str | None, sources: Sequence[Any]) -> bool:
    described = (_pandas(source).get("columns", ()) for source in sources)
    types = [[x.get("numpy_type") for x in each if x["field_name"] == name] for each in described]
    return all(each == types[0] for each in types)


def _merged(described: Sequence[Any], written: Any, names: Mapping[str, str]) -> dict[str, Any]:
    (_, first), columns = described[0], dict[str, Any]()
    index = first["index_columns"]
    if any(pandas["index_columns"] != index for _, pandas in described):
        index = []
    for source, pandas in described:
        for column in pandas["columns"]:
            old = column["field_name"]
            # Another file may have widened the column's type.
            if old in source.names and (
                old in index or source.field(old).type == written.field(names[old]).type
            ):
                name = column["name"] if old in index else names[old]
                columns.setdefault(old, column | {"name": name, "field_name": names[old]})
    # The results' names are strings, so the others can no longer be numbers or tuples.
    levels = first.get("column_indexes") or []
    plain = len(levels) == 1 and levels[0].get("pandas_type") in ("unicode", "object")
    return dict(first) | {
        "index_columns": [names.get(x, x) if isinstance(x, str) else x for x in index],
        "columns": list(columns.values()),
        "column_indexes": levels if plain else [],
    }


def _pandas(schema: Any) -> dict[str, Any]:
    """Empty if the notes are missing, or in a form that pandas would not have written."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        pandas: dict[str, Any] = schema.pandas_metadata
        columns, levels = pandas["columns"], pandas.get("column_indexes") or []
        if (
            all(isinstance(x, list) for x in (columns, levels, pandas["index_columns"]))
            and all(isinstance(x["field_name"], str) and "name" in x for x in columns)
            and all(isinstance(x, dict) for x in levels)
        ):
            return pandas
    return {}
