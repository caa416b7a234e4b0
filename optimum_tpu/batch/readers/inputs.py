"""A job's input files: checked and counted once before the model loads, then streamed."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow

from optimum_tpu.batch.fields import no_prompt_message
from optimum_tpu.batch.readers.formats import detect_format, read_records
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError


@dataclass(frozen=True)
class _Stamp:
    """What changes when a file is written."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Input:
    path: Path
    format: str
    rows: int
    sha256: str
    stamp: _Stamp

    @classmethod
    def scan(cls, name: str | os.PathLike, settings: Settings) -> "Input":
        """Reads a whole file, so that a fault that would stop the job is met now and not hours into it."""
        path = Path(name)
        with _explained(path):
            stamp = _Stamp.of(path)
            if not path.is_file():
                raise InvalidInputError(f"{path} is a folder or a pipe: name files, which can be read again to resume")
            format = detect_format(path, settings)
            rows = _count_rows(read_records(path, format, settings), path, settings.column)
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(path, format, rows, sha256, stamp)

    def records(self, settings: Settings) -> Iterator[Record]:
        """Yields the records that were counted. Raises if the file has changed since."""
        with _explained(self.path):
            self._check_unchanged()
            yield from islice(read_records(self.path, self.format, settings), self.rows)
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        if _Stamp.of(self.path) != self.stamp:
            raise InvalidInputError(f"{self.path} changed while the job ran: put it back, or start a new output")


def _count_rows(records: Iterable[Record], path: Path, column: str | None) -> int:
    """Returns the number of records, or refuses a file in which none has a prompt."""
    count = 0
    first = None
    any_has_prompt = False
    for record in records:
        count += 1
        first = first or record
        any_has_prompt = any_has_prompt or record.has_prompt(column)
    if first is None:
        raise InvalidInputError(f"{path} has no rows")
    if not any_has_prompt:
        found = first.value if isinstance(first.value, Mapping) else ()
        cause = first.problem or no_prompt_message(column, found)
        raise InvalidInputError(f"no row has a prompt. {first.place}: {cause}")
    return count


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turns a failure to read the file into an error that names it."""
    try:
        yield
    except UnicodeError as error:
        raise InvalidInputError(f"cannot decode {path} ({error}): save it as UTF-8, or pass --encoding") from error
    except (OSError, pyarrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {path}: {cause}") from error
