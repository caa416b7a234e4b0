"""Finds the files that a job's input names stand for: a file, a folder or a pattern."""

import glob
import logging
import os
import re
from dataclasses import replace
from pathlib import PurePath

from fsspec.utils import glob_translate

from optimum_tpu.batch.readers.formats import named_format
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.storage import Location
from optimum_tpu.errors import InvalidInputError

logger = logging.getLogger(__name__)
_HIDDEN = (".", "_")  # as Spark's _SUCCESS and a repository's .gitattributes are


class NoSuchInput(InvalidInputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"cannot read {name:.500}: No such file or folder, and no file matches it")
        self.name = name


def list_files(location: Location, settings: Settings, output: Location | None) -> list[Location]:
    """Returns the files, in the order of their paths."""
    kind = location.kind()
    if kind == "file":
        return [location]
    if kind == "directory":
        _refuse_output_among(location / "**", output)
        return _data_files(location, _visible(location, location.descendants()), settings)
    if kind is not None:
        raise InvalidInputError(f"{location} is a pipe or a device: name files, which can be read again to resume")
    if not glob.has_magic(location.name) or not (matches := _matches(location, output)):
        raise NoSuchInput(location.name)
    return matches


def _matches(pattern: Location, output: Location | None) -> list[Location]:
    """Returns the files that match a pattern. Hidden ones count only if the pattern spells such a name."""
    _refuse_output_among(pattern, output)
    name_parts = pattern.name.rstrip("/").split("/")
    first_wildcard = next(index for index, part in enumerate(name_parts) if glob.has_magic(part))
    varying_parts = name_parts[first_wildcard:]
    base_name = "/".join(name_parts[:first_wildcard])
    path_parts = pattern.path.rstrip("/").split("/")
    base_path = "/".join(path_parts[: -len(varying_parts)]) or pattern.filesystem.root_marker
    base = replace(pattern, name=base_name, path=base_path)
    asks_for_hidden = any(part.startswith(_HIDDEN) for part in varying_parts)
    return _visible(base, pattern.matches(), hidden=() if asks_for_hidden else _HIDDEN)


def _refuse_output_among(pattern: Location, output: Location | None) -> None:
    """Refuses an output that a resumed job, or another shard, would take for input."""
    if output is None or output.filesystem.protocol != pattern.filesystem.protocol:
        return
    matcher = re.compile(glob_translate(os.path.normpath(pattern.path)))
    path = os.path.normpath(output.path)
    part = "part.parquet" if named_format(output) in (None, "parquet") else "part.jsonl"
    if matcher.match(path) or matcher.match(f"{path}/{part}"):
        raise InvalidInputError(f"{output} would be among the inputs, {pattern}: put the output elsewhere")


def _visible(base: Location, paths: list[str], hidden: tuple[str, ...] = _HIDDEN) -> list[Location]:
    """Returns the files at these paths below `base`, without the hidden ones."""
    files = []
    for path in paths:
        relative = PurePath(path).relative_to(base.path)
        file = base / str(relative) if base.name else replace(base, name=str(relative), path=path)
        if path.endswith("/") or not relative.parts:  # a store's marker for a folder
            continue
        if not any(part.startswith(hidden) for part in relative.parts):
            files.append(file)
        elif relative.name.startswith("_") and named_format(file):
            logger.warning(f"{file} is skipped, since its name begins with an underscore.")
    return files


def _data_files(folder: Location, files: list[Location], settings: Settings) -> list[Location]:
    """Returns those of a folder's files that hold rows, or refuses a folder in which that is not clear."""
    formats = {file: named_format(file) for file in files}
    if settings.format:
        chosen = [file for file in files if formats[file] == settings.format] or files
    else:
        chosen = [file for file in files if formats[file]]
        if len(found := sorted({str(formats[file]) for file in chosen})) > 1:
            raise InvalidInputError(f"{folder} holds {' and '.join(found)}: choose with --format, or with a pattern")
    if not chosen:
        raise InvalidInputError(f"{folder} holds no file whose name tells a format: pass --format, or another folder")
    if skipped := sorted(file.name for file in formats.keys() - set(chosen)):
        logger.warning(f"{folder}: {len(skipped)} of its files are skipped as not data, such as {skipped[0]}.")
    return chosen
