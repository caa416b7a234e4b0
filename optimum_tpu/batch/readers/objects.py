"""Inputs that are Python objects: a `datasets.Dataset`, a DataFrame, an Arrow table, or any iterable of rows."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow

from optimum_tpu.batch.fields import Fields
from optimum_tpu.batch.readers.columns import Columns, ColumnSurvey, columns_of, plain_type
from optimum_tpu.batch.readers.files import check_columns
from optimum_tpu.batch.readers.inputs import IsWanted
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.values import as_text, quoted
from optimum_tpu.errors import InvalidInputError

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class InputObject:
    read: Callable[[], Iterable[Any]]
    rows: int | None = None  # None unless it is a table, which alone can be read again
    columns: Columns = field(default_factory=dict)
    format = "table"
    is_remote = False

    @classmethod
    def of(cls, rows: Any, fields: Fields) -> "InputObject":
        if _is_a(rows, "datasets", "Dataset") and rows.format["type"] != "custom":  # a transform decides the columns
            table = _from_dataset(rows, fields)
        elif _is_a(rows, "pandas", "DataFrame"):
            table = _from_frame(rows, fields)
        elif isinstance(rows, pyarrow.Table | pyarrow.RecordBatch):
            table = _from_arrow(pyarrow.table(rows), fields)
        elif _is_a(rows, "datasets", "DatasetDict"):
            raise InvalidInputError(f"`inputs` must be one split of the DatasetDict, which has {', '.join(rows)}")
        else:
            return cls(lambda: rows)
        check_columns(f"the {type(rows).__name__}", table.columns, fields)
        return table

    def description(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for row in self.read():
            digest.update(as_text(row).encode(errors="backslashreplace"))
        return {"name": "a table", "format": self.format, "rows": self.rows, "sha256": digest.hexdigest()}

    def records(self, settings: Settings, is_wanted: IsWanted) -> Iterator[tuple[int, Record]]:
        """Yields a record for each dictionary. A string is refused: it might be a file's name, and not a prompt."""
        for index, row in enumerate(self.read()):
            if not isinstance(row, Mapping):
                raise InvalidInputError(f"`inputs` must be a list of files, or yield dictionaries, not {quoted(row)}")
            yield index, Record(f"row {index}", row, is_padded=self.rows is not None)


def _is_a(value: Any, package: str, name: str) -> bool:
    """Whether a value is of an optional package's class. Whoever made one has imported that package."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def _used_once(names: list[Any], fields: Fields) -> list[Any]:
    used = fields.used(names)
    if repeated := [name for name in used if names.count(name) > 1]:
        raise InvalidInputError(f"two columns are named `{repeated[0]}`: rename one")
    return used


def _from_arrow(table: pyarrow.Table, fields: Fields) -> InputObject:
    used = _used_once(table.column_names, fields)

    def read() -> Iterator[dict[str, Any]]:
        for batch in table.select(used).to_batches(_ROWS_AT_ONCE):
            yield from batch.to_pylist()

    return InputObject(read, table.num_rows, columns_of(table.schema))


def _from_dataset(dataset: Any, fields: Fields) -> InputObject:
    """Returns a data set as an input. It gives the rows itself, since it knows their order and their features."""
    used = dataset.with_format(None).select_columns(fields.used(dataset.column_names))
    return InputObject(lambda: used, len(dataset), columns_of(dataset.features.arrow_schema))


def _from_frame(frame: Any, fields: Fields) -> InputObject:
    """Returns a DataFrame as an input, with a named index as a column.

    Columns of Python objects are not converted, since Arrow would force them to one type.
    """
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    used = _used_once(list(frame.columns), fields)

    def read() -> Iterator[dict[str, Any]]:
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            some = frame.iloc[start : start + _ROWS_AT_ONCE]
            for values in zip(*(_cells(some[name]) for name in used)):
                yield dict(zip(map(str, used), values))

    columns = {str(name): pyarrow.null() for name in frame.columns}
    return InputObject(read, len(frame), columns | {str(name): _type_of(frame[name]) for name in used})


def _is_typed(series: Any) -> bool:
    """Whether a column has a type that Arrow knows."""
    return series.dtype != object and not hasattr(series, "sparse")


def _cells(series: Any) -> list[Any]:
    if _is_typed(series):
        return pyarrow.array(series).to_pylist()
    return [None if is_missing else _without_numpy(value) for value, is_missing in zip(series, series.isna())]


def _type_of(series: Any) -> pyarrow.DataType:
    if _is_typed(series):
        return plain_type(pyarrow.array(series.iloc[:1]).type)
    survey = ColumnSurvey()
    for cell in _cells(series):
        survey.add({"cell": cell})
    return survey.columns().get("cell", pyarrow.null())


def _without_numpy(value: Any) -> Any:
    """Returns a value with lists for its arrays, which is how pandas reads the lists in Parquet."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_numpy(item) for key, item in value.items()}
    return [_without_numpy(item) for item in value] if isinstance(value, list) else value
