"""Tells an input file's format, and reads the file in it."""

from collections.abc import Iterator
from pathlib import Path

from optimum_tpu.batch.fields import names_a_prompt
from optimum_tpu.batch.parameters import from_json
from optimum_tpu.batch.readers.decoding import open_text
from optimum_tpu.batch.readers.json_files import read_json
from optimum_tpu.batch.readers.parquet import read_parquet
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.readers.tables import find_headers, read_table
from optimum_tpu.batch.readers.text_files import read_text
from optimum_tpu.batch.settings import FORMATS, Settings
from optimum_tpu.errors import InvalidInputError

_SUFFIXES = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
}
_PARQUET_MAGIC = b"PAR1"
# What a file is that begins with these bytes, and what to do about it.
_UNREADABLE = {
    b"\x1f\x8b": "compressed with gzip: unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it",
    b"PK\x03\x04": "a workbook or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook: save it as CSV",
}
_MAGIC_BYTES = 4


def detect_format(path: Path, settings: Settings) -> str:
    """Returns one of `FORMATS`: the job's own, or the one that the file's name tells."""
    with path.open("rb") as file:
        head = file.read(_MAGIC_BYTES)
    for magic, description in _UNREADABLE.items():
        if head.startswith(magic):
            raise InvalidInputError(f"{path} is {description}")
    if settings.format:
        return settings.format
    if head == _PARQUET_MAGIC:
        return "parquet"
    format = _SUFFIXES.get(path.suffix.lower())
    if format is None:
        raise InvalidInputError(f"the name of {path} does not tell its format: pass --format {'|'.join(FORMATS)}")
    if format == "text" and (other := _apparent_format(path, settings)):
        raise InvalidInputError(
            f"{path} begins like {other.upper()}: pass --format {other}, or --format text if each line is a prompt"
        )
    return format


def read_records(path: Path, format: str, settings: Settings) -> Iterator[Record]:
    if format == "parquet":
        yield from read_parquet(path, settings.column)
        return
    with open_text(path, settings.encoding) as file:
        if format == "json":
            yield from read_json(file, str(path))
        elif format == "text":
            yield from read_text(file, str(path))
        else:
            yield from read_table(file, str(path), settings.column, quoted=format == "csv")


def _apparent_format(path: Path, settings: Settings) -> str | None:
    """Returns the other format that a .txt file begins like. Excel saves tables so, and Notepad any file."""
    with open_text(path, settings.encoding) as file:
        first_line = next((line for line in file if line.strip()), "")
    value = from_json(first_line)
    if first_line.strip() == "[" or (isinstance(value, dict) and names_a_prompt(value, settings.column)):
        return "json"
    return "csv" if find_headers([first_line], settings.column) else None
