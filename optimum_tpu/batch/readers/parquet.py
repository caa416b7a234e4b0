"""Reads Parquet, a few rows at a time, and only the row groups and columns that a job needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow.parquet

from optimum_tpu.batch.fields import Fields
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.readers.sources import Source

MAGIC = b"PAR1"
_ROWS_AT_ONCE = 256


def read_footer(source: Source) -> tuple[pyarrow.Schema, int]:
    """Returns the file's schema, and its number of rows."""
    with _opened(source) as file:
        return file.schema_arrow, file.metadata.num_rows


def check_pages(source: Source, fields: Fields) -> None:
    """Raises unless all the columns in use can be decoded."""
    with _opened(source) as file:
        for _ in file.iter_batches(_ROWS_AT_ONCE, columns=fields.used(file.schema_arrow.names), use_threads=False):
            pass


def read_parquet(source: Source, fields: Fields, is_wanted: Callable[[range], bool]) -> Iterator[tuple[int, Record]]:
    """Yields the rows of each row group that `is_wanted`, with their indices in the file."""
    with _opened(source) as file:
        columns = fields.used(file.schema_arrow.names)
        indices = range(0)
        for group in range(file.num_row_groups):
            indices = range(indices.stop, indices.stop + file.metadata.row_group(group).num_rows)
            if not is_wanted(indices):
                continue
            batches = file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for index, row in zip(indices, rows, strict=True):
                yield index, Record(f"{source.location}, row {index + 1}", row, from_table=True, is_padded=True)


@contextmanager
def _opened(source: Source) -> Iterator[pyarrow.parquet.ParquetFile]:
    # By default pyarrow holds a whole row group, and that can be the whole file.
    options = {"pre_buffer": False, "buffer_size": source.block_size}
    with source.open_ranges() as content, pyarrow.parquet.ParquetFile(content, **options) as file:
        yield file
