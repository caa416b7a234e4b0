"""The Parquet format of an output. All its parts have one schema, which follows from the inputs' alone."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from optimum_tpu.batch.fields import Fields, canonical
from optimum_tpu.batch.outcomes import Outcome
from optimum_tpu.batch.outputs.output import Result
from optimum_tpu.batch.outputs.results import ENTRY_NAMES, answer_fields, entry_of, kept_name
from optimum_tpu.batch.readers.columns import common_type
from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.summary import Entry
from optimum_tpu.batch.values import as_text, quoted
from optimum_tpu.errors import InvalidInputError

_ROWS_AT_ONCE = 256  # that wait as Python objects, which are many times larger than Arrow's
_TOKEN = {"token": pa.string(), "logprob": pa.float64(), "bytes": pa.list_(pa.uint8())}
_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_CHOICE = {
    "text": pa.string(),
    "finish_reason": pa.string(),
    "completion_tokens": pa.int64(),
    "reasoning": pa.string(),
    "tool_calls": pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})),
    "logprobs": pa.list_(pa.struct(_TOKEN | {"top_logprobs": pa.list_(pa.struct(_TOKEN))})),
}
_REPLY = _CHOICE | {"choices": pa.list_(pa.struct(_CHOICE))}
_SCORE = {"log_likelihood": pa.float64(), "perplexity": pa.float64(), "scored_tokens": pa.int64()}
_ANSWERS = {"generate": _REPLY, "score": _SCORE, "embed": {"embedding": pa.list_(pa.float32())}}


class Parquet:
    suffix = ".parquet"

    def __init__(self, inputs: Sequence[Input], fields: Fields) -> None:
        id_type = _type_among(inputs, fields.id)
        self._has_ids = id_type is not None
        kept = {kept_name(name): _type_among(inputs, [canonical(name)]) or pa.string() for name in fields.kept}
        self._copied_types = {"id": id_type or pa.int64(), **kept}
        self.schema = pa.schema(
            {"id": self._copied_types["id"], "row": pa.int64(), **kept}
            | _ANSWERS[fields.work]
            | {"prompt_tokens": pa.int64(), "error": pa.string()}
        )

    def result(self, outcome: Outcome) -> Result:
        """Returns a row of the table. A value that its column cannot hold is left out, and is the row's error."""
        id = outcome.position if outcome.id is None and not self._has_ids else outcome.id
        copied = {"id": id} | {kept_name(name): value for name, value in outcome.kept.items()}
        result: Result = {"row": outcome.position}
        for name, value in copied.items():
            try:
                result[name] = _fitted(value, self._copied_types[name])
            except ValueError as misfit:
                outcome = replace(outcome, problem=outcome.problem or f"the output's `{name}` {misfit}")
        result |= answer_fields(outcome)
        if outcome.error:
            result["error"] = outcome.error.encode(errors="backslashreplace").decode()  # a file's name may be no text
        return result

    def entry(self, result: Mapping[str, Any]) -> Entry | None:
        return entry_of(result)

    def new_part(self) -> "_ParquetPart":
        return _ParquetPart(self.schema)

    def read_part(self, file: Any) -> list[Entry | None]:
        with pyarrow.parquet.ParquetFile(file) as part:
            columns = [name for name in part.schema_arrow.names if name in ENTRY_NAMES]
            if "row" not in columns:
                return [None]
            return [entry_of(result) for result in part.read(columns, use_threads=False).to_pylist()]

    def without_errors(self, content: bytes) -> bytes:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(content), page_checksum_verification=True).read()
        has_no_error = pyarrow.compute.is_null(table["error"])
        return _content(table.filter(has_no_error))


class _ParquetPart:
    def __init__(self, schema: pa.Schema) -> None:
        self.size = 0
        self._schema = schema
        self._results: list[Result] = []
        self._batches: list[pa.RecordBatch] = []

    def add(self, result: Result) -> None:
        self._results.append(dict(result))  # the caller gets it too, and may change it
        if len(self._results) >= _ROWS_AT_ONCE:
            self._convert()

    def content(self) -> bytes:
        self._convert()
        return _content(pa.Table.from_batches(self._batches, self._schema))

    def _convert(self) -> None:
        results = self._results
        self._results = []
        self._batches.append(pa.RecordBatch.from_pylist(results, self._schema))
        self.size += self._batches[-1].nbytes


def _content(table: pa.Table) -> bytes:
    file = io.BytesIO()
    with pyarrow.parquet.ParquetWriter(file, table.schema, write_page_checksum=True) as writer:
        if table.num_rows:  # `datasets` cannot read a row group that is empty
            writer.write_table(table)
    return file.getvalue()


def _type_among(inputs: Sequence[Input], names: Sequence[str]) -> pa.DataType | None:
    """Returns a type for the values in the inputs' columns of these names, or None if there is no such column."""
    types = [type for input in inputs for name, type in input.columns.items() if canonical(name) in names]
    if not types:
        return None
    common = common_type(types)
    try:
        pa.array([None], common)
    except pa.ArrowNotImplementedError:  # an extension type within a list or a struct
        raise InvalidInputError(
            f"`{names[-1]}` is of {common}, which cannot be copied: join it by `id` later"
        ) from None
    return pa.string() if pa.types.is_null(common) else common


def _fitted(value: Any, type: pa.DataType) -> Any:
    """Returns a value as a column of this type holds it. Raises a ValueError if it cannot, or only by changing it."""
    if value is None:
        return None
    if pa.types.is_string(type) or pa.types.is_large_string(type):
        value = as_text(value)
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        (stored,) = pa.array([value], type)
        if not pa.types.is_integer(type) or stored.as_py() == value:
            return value
    raise ValueError(f"holds {type}, not {quoted(value)}: an output of JSON Lines takes any value")
