"""A job's input files: checked and counted once before the model loads, then streamed."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pyarrow
import pyarrow.parquet

from optimum_tpu.batch.parameters import from_json
from optimum_tpu.batch.readers.decoding import bad_bytes, open_text
from optimum_tpu.batch.readers.json_files import read_json
from optimum_tpu.batch.readers.records import Record, no_prompt
from optimum_tpu.batch.readers.tables import find_headers, read_table
from optimum_tpu.batch.rows import has_prompt, is_used
from optimum_tpu.batch.settings import FORMATS, Settings
from optimum_tpu.errors import InvalidInputError

_SUFFIXES = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_PACKED = {
    b"\x1f\x8b": "compressed with gzip: unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it",
    b"PK\x03\x04": "a workbook or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook: save it as CSV",
}


@dataclass(frozen=True)
class Input:
    path: Path
    format: str
    rows: int
    sha256: str
    stamp: tuple[int, int]

    @classmethod
    def scan(cls, name: str | os.PathLike, settings: Settings) -> "Input":
        """Reads it all, so that a fault that would stop the job is met now and not hours into it."""
        path = Path(name)
        with _explained(path):
            stamp = _stamp(path)
            if not path.is_file():
                raise InvalidInputError(f"{path} is a folder or a pipe: name files, which can be read again to resume")
            format, rows, first, usable = _format(path, settings), 0, None, False
            for record in _read(path, format, settings):
                rows, first = rows + 1, first or record
                usable = usable or has_prompt(record, settings.column)
            if first is None:
                raise InvalidInputError(f"{path} has no rows")
            if not usable:
                found = first.value if isinstance(first.value, Mapping) else ()
                cause = first.problem or no_prompt(settings.column, found)
                raise InvalidInputError(f"no row has a prompt. {first.place}: {cause}")
            with path.open("rb") as file:
                return cls(path, format, rows, hashlib.file_digest(file, "sha256").hexdigest(), stamp)

    def records(self, settings: Settings) -> Iterator[Record]:
        with _explained(self.path):
            self._check_unchanged()
            for count, record in enumerate(_read(self.path, self.format, settings), 1):
                if count > self.rows:
                    break
                yield record
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise InvalidInputError(f"{self.path} changed while the job ran: put it back, or start a new output")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InvalidInputError(f"cannot decode {path} ({error}): save it as UTF-8, or pass --encoding") from error
    except (OSError, pyarrow.ArrowException) as error:
        raise InvalidInputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _format(path: Path, settings: Settings) -> str:
    with path.open("rb") as file:
        head = file.read(4)
    if packed := next((what for magic, what in _PACKED.items() if head.startswith(magic)), None):
        raise InvalidInputError(f"{path} is {packed}")
    if settings.format:
        return settings.format
    if head == b"PAR1" or path.suffix.lower() == ".parquet":
        return "parquet"
    if (format := _SUFFIXES.get(path.suffix.lower())) is None:
        raise InvalidInputError(f"the name of {path} does not tell its format: pass --format {'|'.join(FORMATS)}")
    if format == "text" and (other := _disguised(path, settings)):
        raise InvalidInputError(
            f"{path} begins like {other.upper()}: pass --format {other}, or --format text if each line is a prompt"
        )
    return format


def _disguised(path: Path, settings: Settings) -> str | None:
    """Excel saves tables as .txt, and Notepad adds .txt to any name."""
    with open_text(path, settings.encoding) as file:
        first = next((line for line in file if line.strip()), "")
    value = from_json(first)
    if first.strip() == "[" or (isinstance(value, dict) and has_prompt(Record("", value), settings.column)):
        return "json"
    return "csv" if find_headers([first], settings.column) else None


def _read(path: Path, format: str, settings: Settings) -> Iterator[Record]:
    if format == "parquet":
        yield from _read_parquet(path, settings.column)
        return
    with open_text(path, settings.encoding) as file:
        if format == "json":
            yield from read_json(file, str(path))
        elif format == "text":
            yield from _read_text(file, str(path))
        else:
            yield from read_table(file, str(path), settings.column, quoted=format == "csv")


def _read_text(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield Record(f"{name}, line {number}", line.rstrip("\r\n"), bad_bytes(line))


def _read_parquet(path: Path, column: str | None) -> Iterator[Record]:
    # By default pyarrow holds a whole row group, and that can be the whole file.
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        names = file.schema_arrow.names
        if not has_prompt(Record("", dict.fromkeys(names)), column):
            raise InvalidInputError(f"{path}: {no_prompt(column, names)}")
        batches = file.iter_batches(256, columns=[x for x in names if is_used(x, column)], use_threads=False)
        for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
            yield Record(f"{path}, row {number}", fields)
