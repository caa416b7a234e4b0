"""Tells an input file's format, and reads a file of text in it."""

from collections.abc import Generator
from pathlib import PurePath

from optimum_tpu.batch.readers import parquet
from optimum_tpu.batch.readers.json_files import read_json
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.readers.sources import COMPRESSED_SUFFIXES, Source
from optimum_tpu.batch.readers.tables import find_headers, read_table
from optimum_tpu.batch.readers.text_files import read_text
from optimum_tpu.batch.settings import FORMATS, Settings
from optimum_tpu.batch.storage import Location
from optimum_tpu.batch.values import from_json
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
# What a file is that begins with these bytes, and what to do about it.
_UNREADABLE = {
    b"PK\x03\x04": "a workbook or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook: save it as CSV",
}


def named_format(location: Location) -> str | None:
    """Returns the format that a file's name tells, if it tells one."""
    name = PurePath(location.path.lower())
    if name.suffix in COMPRESSED_SUFFIXES:
        name = name.with_suffix("")
    return _SUFFIXES.get(name.suffix)


def detect_format(source: Source, settings: Settings) -> str:
    """Returns one of `FORMATS`: the job's own, or the one that the file's beginning or its name tells."""
    location = source.location
    with source.open(glance=True) as file:
        head = file.peek()
    for magic, description in _UNREADABLE.items():
        if head.startswith(magic):
            raise InvalidInputError(f"{location} is {description}")
    if settings.format:
        return settings.format
    if head.startswith(parquet.MAGIC):
        return "parquet"
    format = named_format(location)
    if format is None:
        raise InvalidInputError(f"the name of {location} does not tell its format: pass --format {'|'.join(FORMATS)}")
    if format == "text":
        _check_is_plain_text(source, settings)
    return format


def read_records(
    source: Source, format: str, settings: Settings, glance: bool = False
) -> Generator[Record, None, None]:
    """Yields the records of a file in any format but Parquet."""
    name = source.location.name
    with source.open_text(settings.encoding, glance) as file:
        if format == "json":
            yield from read_json(file, name)
        elif format == "text":
            yield from read_text(file, name, is_encoding_named=settings.encoding is not None)
        else:
            yield from read_table(file, name, settings.fields, quoted=format == "csv")


def _check_is_plain_text(source: Source, settings: Settings) -> None:
    """Refuses a .txt file that begins like another format. Excel saves tables so, and Notepad any file."""
    with source.open_text(settings.encoding, glance=True) as file:
        first_line = next((line for line in file if line.strip()), "")
    value = from_json(first_line)
    if first_line.strip() == "[" or (isinstance(value, dict) and settings.fields.has_prompt(value)):
        other = "json"
    elif find_headers([first_line], settings.fields):
        other = "csv"
    else:
        return
    way_out = f"pass --format {other}, or --format text if each line is a prompt"
    raise InvalidInputError(f"{source.location} begins like {other.upper()}: {way_out}")
