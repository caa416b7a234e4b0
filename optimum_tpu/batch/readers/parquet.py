"""Reads Parquet, a few rows at a time and only the columns that a job uses."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet

from optimum_tpu.batch.fields import canonical, names_a_prompt, no_prompt_message, used_names
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.errors import InvalidInputError

_BUFFER_BYTES = 2**20
_ROWS_AT_ONCE = 256


def read_parquet(path: Path, column: str | None) -> Iterator[Record]:
    # By default pyarrow holds a whole row group, and that can be the whole file.
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
        names = file.schema_arrow.names
        if not names_a_prompt(names, column):
            raise InvalidInputError(f"{path}: {no_prompt_message(column, names)}")
        used = [name for name in names if canonical(name) in used_names(column)]
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=used, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(f"{path}, row {number}", row, from_table=True)
