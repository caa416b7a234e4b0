"""Chooses a job's format and its kind of output."""

import os
from collections.abc import Sequence
from pathlib import Path

from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.outputs.file import OutputFile, manifest_beside
from optimum_tpu.batch.outputs.folder import OutputFolder
from optimum_tpu.batch.outputs.format import Format
from optimum_tpu.batch.outputs.lines import JsonLines, LineFormat, OpenAILines
from optimum_tpu.batch.outputs.output import Output
from optimum_tpu.batch.outputs.parquet import Parquet
from optimum_tpu.batch.readers.files import InputFile
from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.readers.sources import COMPRESSED_SUFFIXES
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.storage import Location
from optimum_tpu.errors import InvalidInputError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def default_format(location: Location) -> str:
    """Returns the format that an output's name tells."""
    name = location.path.rstrip("/").lower()
    path = Path(location.path)
    if location.is_local and os.path.isfile(path) and manifest_beside(path).exists():
        return "jsonl"  # version 1 wrote that under any name
    if name.endswith(COMPRESSED_SUFFIXES):
        raise InvalidInputError(f"{location} would not be compressed, as its name says: end it in .jsonl or .parquet")
    if location.is_local:
        return "parquet" if name.endswith(".parquet") else "jsonl"
    return "jsonl" if name.endswith(_JSON_SUFFIXES) else "parquet"


def make_format(settings: Settings, inputs: Sequence[Input], model: str) -> Format:
    if settings.output_format == "parquet":
        return Parquet(inputs, settings.fields)
    return OpenAILines(model) if settings.output_format == "openai" else JsonLines(settings.fields)


def open_output(
    location: Location, manifest: Manifest, format: Format, inputs: Sequence[Input], settings: Settings
) -> Output:
    if not (location.is_local and isinstance(format, LineFormat)):
        return OutputFolder(location, manifest.for_all_shards(), format, settings)
    paths = [Path(x.location.path) for x in inputs if isinstance(x, InputFile) and x.location.is_local]
    path = Path(location.path if "://" in location.name else location.name)  # short in messages, unless it is a URL
    return OutputFile(path, manifest, format, paths, settings.retry_errors)
