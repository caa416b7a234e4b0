"""A job's input files: looked at once before the model loads, and then streamed."""

import lzma
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow

from optimum_tpu.batch.fields import Fields
from optimum_tpu.batch.readers.columns import Columns, ColumnSurvey, columns_of
from optimum_tpu.batch.readers.formats import detect_format, named_format, read_records
from optimum_tpu.batch.readers.inputs import IsWanted
from optimum_tpu.batch.readers.listing import list_files
from optimum_tpu.batch.readers.parquet import check_pages, read_footer, read_parquet
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.readers.sources import Source
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.storage import Location, cause_of, in_parallel
from optimum_tpu.errors import InvalidInputError

_SAMPLED_ROWS = 1000  # of remote text. They decide the types in a Parquet output, so a change would split those.


@dataclass(frozen=True)
class InputFile:
    source: Source
    format: str
    rows: int | None  # remote text is not counted
    columns: Columns
    sha256: str | None  # None if the store's checksum stands for it

    @classmethod
    def scan(cls, location: Location, settings: Settings, sample: bool = True) -> "InputFile":
        """Finds the faults that would stop the job, now and not hours into it.

        A local file is read whole. Of remote text, only a `sample` is read; without that, its name is trusted.
        """
        with _explained(location):
            source = Source(location, location.stamp())
            named = settings.format or named_format(location)
            format = named if named and not sample else detect_format(source, settings)
            rows: int | None = None
            columns = {}
            if format == "parquet":
                schema, rows = read_footer(source)
                columns = columns_of(schema)
                check_columns(location.name, columns, settings.fields)
                if location.is_local:
                    check_pages(source, settings.fields)
            elif location.is_local:
                rows, columns = _survey(read_records(source, format, settings), settings.fields)
            elif sample:
                with closing(read_records(source, format, settings, glance=True)) as records:
                    _, columns = _survey(islice(records, _SAMPLED_ROWS), settings.fields)
            return cls(source, format, rows, columns, None if source.stamp.checksum else source.sha256())

    @property
    def location(self) -> Location:
        return self.source.location

    @property
    def is_remote(self) -> bool:
        return not self.location.is_local

    def description(self) -> dict[str, Any]:
        stamp = self.source.stamp
        contents = {"sha256": self.sha256} if self.sha256 else {"size": stamp.size, "checksum": stamp.checksum}
        return {"name": self.location.name, "format": self.format, "rows": self.rows, **contents}

    def records(self, settings: Settings, is_wanted: IsWanted) -> Iterator[tuple[int, Record]]:
        """Yields records with their indices. Raises if the file has changed since it was scanned."""
        with _explained(self.location):
            if self.format == "parquet":
                yield from read_parquet(self.source, settings.fields, is_wanted)
            else:
                yield from enumerate(read_records(self.source, self.format, settings))
            self.source.check_unchanged()


def scan_files(
    names: Sequence[str | os.PathLike], settings: Settings, output: str | os.PathLike | None = None
) -> list[InputFile]:
    """Returns the files that the names stand for, or refuses a name that gives no rows."""
    files = []
    output_location = None if output is None else Location.of(output)
    for location in map(Location.of, names):
        with _explained(location):
            listed = list_files(location, settings, output_location)
        found = _scan_all(listed, settings)
        if all(file.rows == 0 or not file.source.stamp.size for file in found):
            raise InvalidInputError(f"{location} has no rows")
        files += found
    return files


def _scan_all(locations: list[Location], settings: Settings) -> list[InputFile]:
    """Scans the files of one name. The first that has rows is taken as the sample of remote text."""
    if locations[0].is_local:
        return [InputFile.scan(location, settings) for location in locations]
    remaining = iter(locations)
    files = []
    for location in remaining:
        files.append(InputFile.scan(location, settings))
        if files[-1].columns:
            break
    return files + list(in_parallel(lambda location: InputFile.scan(location, settings, sample=False), remaining))


def check_columns(name: str, columns: Columns, fields: Fields) -> None:
    """Refuses a table that lacks a column which the job needs."""
    if not fields.has_prompt(columns):
        raise InvalidInputError(f"{name}: {fields.no_prompt_message(columns)}")
    if complaint := fields.missing_copy_message(columns):
        raise InvalidInputError(f"{name}: {complaint}")


def _survey(records: Iterable[Record], fields: Fields) -> tuple[int, Columns]:
    """Returns the number of records and their columns, or refuses records that all lack what the job needs."""
    count = 0
    first = None
    any_has_prompt = False
    survey = ColumnSurvey()
    for record in records:
        count += 1
        first = first or record
        any_has_prompt = any_has_prompt or record.has_prompt(fields)
        if isinstance(record.value, Mapping):
            survey.add(record.value)
    columns = survey.columns()
    if first and not any_has_prompt:
        found = first.value if isinstance(first.value, Mapping) else ()
        raise InvalidInputError(
            f"no row has a prompt. {first.place}: {first.problem or fields.no_prompt_message(found)}"
        )
    if first and (complaint := fields.missing_copy_message(columns)):
        raise InvalidInputError(f"{first.place} and the rows after it: {complaint}")
    return count, columns


@contextmanager
def _explained(location: Location) -> Iterator[None]:
    """Turns a failure to read the file into an error that names it."""
    try:
        yield
    except InvalidInputError:
        raise
    except UnicodeError as error:
        raise InvalidInputError(f"cannot decode {location} ({error}): save it as UTF-8, or pass --encoding") from error
    except (OSError, ValueError, OverflowError, EOFError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise InvalidInputError(f"cannot read {location}: {cause_of(error)}") from error
