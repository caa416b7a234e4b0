"""What a job needs of an input, and the rows that it takes from several."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Protocol

from optimum_tpu.batch.readers.columns import Columns
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.settings import Settings

UNKNOWN_END = 2**32  # no job has as many rows
_ROWS_AHEAD = 2048  # seconds of work for a device, in which the next can be fetched
IsWanted = Callable[[range], bool]  # tells whether the job needs any of the rows at these indices


class Input(Protocol):
    @property
    def rows(self) -> int | None:
        """The number of rows, if it is known before they are read."""

    @property
    def columns(self) -> Columns: ...

    @property
    def format(self) -> str: ...

    @property
    def is_remote(self) -> bool: ...

    def description(self) -> dict[str, Any]:
        """Returns what tells it from other inputs, for a manifest."""

    def records(self, settings: Settings, is_wanted: IsWanted) -> Iterator[tuple[int, Record]]:
        """Yields the records with their indices. If it knows its `rows`, it may leave out those not wanted."""


def total_rows(inputs: Sequence[Input]) -> int | None:
    counts = [input.rows for input in inputs]
    return None if None in counts else sum(filter(None, counts))


def is_cut_in_stretches(inputs: Sequence[Input]) -> bool:
    """Whether each shard is one contiguous range of rows, so that none has to fetch all of the inputs."""
    return all(input.is_remote and input.format == "parquet" for input in inputs)


def shard_positions(inputs: Sequence[Input], shard: tuple[int, int]) -> range:
    """Returns the positions of a shard's rows."""
    index, count = shard
    total = total_rows(inputs)
    if total is None:
        return range(index, UNKNOWN_END, count)
    if is_cut_in_stretches(inputs):
        return range(total * index // count, total * (index + 1) // count)
    return range(index, total, count)


def wanted_records(
    inputs: Sequence[Input], settings: Settings, is_done: Callable[[int], bool] = lambda _: False
) -> Iterator[tuple[int, Record]]:
    """Yields the records of the job's shard that are not done, each with its position among all the inputs."""
    owned = shard_positions(inputs, settings.shard)
    start = 0

    def is_wanted(position: int) -> bool:
        return position in owned and not is_done(position)

    def has_wanted(indices: range) -> bool:
        positions = range(max(owned.start, start + indices.start), min(owned.stop, start + indices.stop))
        return any(map(is_wanted, positions))

    for input in inputs:
        index = -1
        if input.rows is None or has_wanted(range(input.rows)):
            for index, record in input.records(settings, has_wanted):
                if is_wanted(start + index):
                    yield start + index, record
        start += index + 1 if input.rows is None else input.rows


def read_ahead(records: Iterator[tuple[int, Record]], inputs: Sequence[Input]) -> Iterator[tuple[int, Record]]:
    """Yields the same records. If they come from a store, a thread fetches the next while these are used."""
    if not any(input.is_remote for input in inputs):
        yield from records
        return
    with ThreadPoolExecutor(1, "optimum-tpu fetcher") as fetcher:
        fetching = fetcher.submit(list, islice(records, _ROWS_AHEAD))
        while fetched := fetching.result():
            fetching = fetcher.submit(list, islice(records, _ROWS_AHEAD))
            yield from fetched
