"""The names and types of an input's columns. A Parquet output needs them before its first row."""

from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any

import pyarrow

Columns = dict[str, pyarrow.DataType]  # by the input's own spelling
_TYPES = {
    bool: pyarrow.bool_(),
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    bytes: pyarrow.binary(),
    date: pyarrow.date32(),
    type(None): pyarrow.null(),
}
_INT64 = range(-(2**63), 2**63)
_MAX_COLUMNS = 1000  # rows of JSON can each have keys of their own


class ColumnSurvey:
    """Finds the columns of rows that have no schema."""

    def __init__(self) -> None:
        self._kinds: dict[str, set[type]] = {}

    def add(self, row: Mapping[Any, Any]) -> None:
        for name, value in row.items():
            if name in self._kinds or len(self._kinds) < _MAX_COLUMNS:
                is_too_large = type(value) is int and value not in _INT64
                self._kinds.setdefault(name, set()).add(str if is_too_large else type(value))

    def columns(self) -> Columns:
        """Returns the columns. One that holds lists, objects or values of several kinds is text."""
        return {
            name: common_type(_TYPES.get(kind, pyarrow.string()) for kind in kinds)
            for name, kinds in self._kinds.items()
        }


def columns_of(schema: pyarrow.Schema) -> Columns:
    """Returns a schema's columns, with the type of its values for one that is stored as a dictionary."""
    return {x.name: x.type.value_type if pyarrow.types.is_dictionary(x.type) else x.type for x in schema}


def common_type(types: Iterable[pyarrow.DataType]) -> pyarrow.DataType:
    """Returns a type that holds the values of all these. Text holds any."""
    schemas = [pyarrow.schema([("column", type)]) for type in types]
    try:
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except pyarrow.ArrowException:
        return pyarrow.string()
