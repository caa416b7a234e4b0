"""Finds the files that a job's input names stand for: a file, a folder or a pattern."""

import glob
import logging
from dataclasses import replace
from pathlib import PurePath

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
    """Returns the files in the order of their paths. A folder or a pattern never includes the job's own output."""
    kind = location.kind()
    if kind == "file":
        return [location]
    if kind == "directory":
        return _data_files(location, _found(location, location.descendants(), output), settings)
    if kind is not None:
        raise InvalidInputError(f"{location} is a pipe or a device: name files, which can be read again to resume")
    matches = _found(location, location.matches(), output) if glob.has_magic(location.name) else []
    if not matches:
        raise NoSuchInput(location.name)
    return matches


def _found(origin: Location, paths: list[str], output: Location | None) -> list[Location]:
    """Returns the files at the paths that a folder or a pattern gave, without the hidden ones."""
    base = _fixed_part(origin)
    files = []
    for path in paths:
        relative = PurePath(path).relative_to(base.path)
        file = base / str(relative) if base.name else replace(base, name=str(relative), path=path)
        is_hidden = any(part.startswith(_HIDDEN) for part in relative.parts)
        is_output = output and (file.lies_in(output) or file.lies_in(replace(output, path=f"{output.path}.job")))
        if relative.parts and not (is_hidden or is_output or path.endswith("/")):
            files.append(file)
    return files


def _fixed_part(origin: Location) -> Location:
    """Returns the folder itself, or the one in which a pattern begins."""
    if origin.kind() == "directory":
        return origin
    parts = origin.name.rstrip("/").split("/")
    varying = len(parts) - next(index for index, part in enumerate(parts) if glob.has_magic(part))
    path = "/".join(origin.path.rstrip("/").split("/")[:-varying]) or origin.filesystem.root_marker
    return replace(origin, name="/".join(parts[:-varying]), path=path)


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
