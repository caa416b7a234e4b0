"""The names and types of an input's columns. A Parquet output needs them before its first row."""

from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any

import pyarrow

Columns = dict[str, pyarrow.DataType]  # by the input's own spelling


class _LongInteger:
    """The kind of an integer that a float would round."""


_TYPES = {
    _LongInteger: pyarrow.int64(),
    bool: pyarrow.bool_(),
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    bytes: pyarrow.binary(),
    date: pyarrow.date32(),
    type(None): pyarrow.null(),
}
_INT64 = range(-(2**63), 2**63)
_EXACT_IN_FLOAT = 2**53
_MAX_COLUMNS = 1000  # rows of JSON can each have keys of their own


class ColumnSurvey:
    """Finds the columns of rows that have no schema."""

    def __init__(self) -> None:
        self._kinds: dict[str, set[type]] = {}

    def add(self, row: Mapping[Any, Any]) -> None:
        for name, value in row.items():
            if name in self._kinds or len(self._kinds) < _MAX_COLUMNS:
                self._kinds.setdefault(name, set()).add(_kind_of(value))

    def columns(self) -> Columns:
        """Returns the columns. One that holds lists, objects or values of several kinds is text."""
        return {name: _type_for(kinds) for name, kinds in self._kinds.items()}


def _kind_of(value: Any) -> type:
    if type(value) is not int or abs(value) <= _EXACT_IN_FLOAT:
        return type(value)
    return _LongInteger if value in _INT64 else str


def _type_for(kinds: set[type]) -> pyarrow.DataType:
    if kinds >= {_LongInteger, float}:
        return pyarrow.string()
    return common_type(_TYPES.get(kind, pyarrow.string()) for kind in kinds)


def columns_of(schema: pyarrow.Schema) -> Columns:
    return {column.name: plain_type(column.type) for column in schema}


def plain_type(type: pyarrow.DataType) -> pyarrow.DataType:
    """Returns the type of a dictionary's values, text for JSON, and any other type as it is."""
    if pyarrow.types.is_dictionary(type):
        return type.value_type
    return pyarrow.string() if getattr(type, "extension_name", None) == "arrow.json" else type


def common_type(types: Iterable[pyarrow.DataType]) -> pyarrow.DataType:
    """Returns a type that holds the values of all these. Text holds any."""
    schemas = [pyarrow.schema([("column", type)]) for type in types]
    try:
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except pyarrow.ArrowException:
        return pyarrow.string()
