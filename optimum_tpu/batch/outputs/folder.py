"""An output that is a folder of parts, for Parquet and for object stores, which cannot append.

A shard's parts are numbered, and each is created only if its name is free. A worker that has read the parts before
number N may write N alone. So of two workers on one shard, one fails to, and stops before it has added a row twice.
"""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import pyarrow

from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.outputs.format import Format, PartWriter
from optimum_tpu.batch.outputs.output import START_AGAIN, OutputError, Progress, Result, explained
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.storage import Location, RangeReader, cause_of, in_parallel
from optimum_tpu.batch.summary import Entry
from optimum_tpu.errors import InvalidInputError

MANIFEST = ".job"  # readers of a folder of Parquet pass over a name that begins with a dot
# A machine that vanishes loses the part under way. The first come soon, and later ones are large enough to read well.
_FIRST_PART_SECONDS = 5.0
_LONGEST_PART_SECONDS = 60.0
_LARGEST_PART_BYTES = 2**23


@dataclass
class _Part:
    writer: PartWriter
    entries: list[Entry] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)


class OutputFolder:
    """The parts of one shard, new or resumed. Other shards may write to the same folder."""

    def __init__(self, location: Location, manifest: Manifest, format: Format, settings: Settings) -> None:
        self.progress = Progress(manifest.rows)
        self.version = manifest.version
        self._location = location
        self._manifest = manifest
        self._format = format
        self._retry_errors = settings.retry_errors
        self._prefix = f"part-{settings.shard[0]:03}-"
        self._part = _Part(format.new_part())
        self._part_seconds = _FIRST_PART_SECONDS
        self._parts_to_retry: list[int] = []
        with explained(location, self.progress):
            self._has_manifest = self._check_folder()
            self._check_store()
            self._next_number = self._resume()

    def append(self, result: Result) -> None:
        part = self._part
        entry = self._format.entry(result)
        assert entry
        part.writer.add(result)
        part.entries.append(entry)
        if part.writer.size >= _LARGEST_PART_BYTES or time.monotonic() - part.started >= self._part_seconds:
            self._commit()
            self._part_seconds = min(2 * self._part_seconds, _LONGEST_PART_SECONDS)

    def close(self) -> None:
        if self._part.entries:
            self._commit()

    def _commit(self) -> None:
        part = self._part
        self._part = _Part(self._format.new_part())  # first, so that no interruption has the rows written twice
        with explained(self._location, self.progress):
            if not self._has_manifest and not (self._location / MANIFEST).create(self._manifest.content()):
                self._check_same_job()
            self._has_manifest = True
            if self._parts_to_retry:
                self._create_part(self._format.new_part())  # stops any other worker before a row is taken from it
                for number in self._parts_to_retry:
                    self._drop_errors(number)
                self._parts_to_retry = []
            self._create_part(part.writer)
        for entry in part.entries:
            self.progress.add(entry)

    def _create_part(self, writer: PartWriter) -> None:
        if not (self._location / self._name(self._next_number)).create(writer.content()):
            raise self._another_job()
        self._next_number += 1

    def _name(self, number: int) -> str:
        return f"{self._prefix}{number:06}{self._format.suffix}"

    def _check_folder(self) -> bool:
        """Refuses what is not this job's folder, nor an empty one. Returns whether it has a manifest."""
        if self._location.kind() not in (None, "directory"):
            raise InvalidInputError(f"{self._location} is a file, and this output is a folder of parts: choose another")
        names = self._location.sizes()
        if (self._location / MANIFEST).kind():  # asked second, since it is written before any part
            self._check_same_job()
            return True
        if any(not name.startswith(".") for name in names):
            raise InvalidInputError(f"{self._location} has files, and no {MANIFEST} to resume from: {START_AGAIN}")
        return False

    def _check_same_job(self) -> None:
        location = self._location / MANIFEST
        earlier = Manifest.parse(location.read(), location.name)
        if difference := self._manifest.difference(earlier, self._retry_errors):
            raise InvalidInputError(f"{self._location} was written with {difference}: {START_AGAIN}")

    def _check_store(self) -> None:
        """Checks that the store takes a file and refuses to overwrite it, before the model has loaded."""
        trial = self._location / f".trial-{secrets.token_hex(8)}"
        trial.create(b"first")
        was_overwritten = trial.create(b"second")
        with suppress(OSError):  # a job needs no permission to delete
            trial.remove()
        if was_overwritten:
            raise OutputError(f"the store of {self._location} cannot refuse to overwrite a file: choose another")

    def _resume(self) -> int:
        """Counts the rows that the parts hold, and returns the next part's number."""
        sizes = self._list_parts()
        if sizes:
            *earlier, last = sorted(sizes)
            last_entries = self._read_part(sizes, last)
            # Only a retry leaves an empty part last. It may be removing the failed rows right now.
            retries = self._retry_errors or not last_entries
            for number, entries in zip(earlier, in_parallel(partial(self._read_part, sizes), earlier)):
                self._count_part(number, entries, retries)
            self._count_part(last, last_entries, retries)
        if self._list_parts().keys() != sizes.keys():  # a listing can miss one of the files that appear meanwhile
            raise self._another_job()
        return max(sizes, default=-1) + 1

    def _count_part(self, number: int, entries: list[Entry | None], retries: bool) -> None:
        """Counts a part's rows as done. If the job `retries`, failed rows do not count, and their part is noted."""
        has_rows_to_retry = False
        for entry in entries:
            if entry is None or not self.progress.can_take(entry):
                raise self._unreadable(number, "it has a row that is not a result of this job, or repeats one")
            if retries and entry.error is not None:
                has_rows_to_retry = True
            else:
                self.progress.add(entry)
        if has_rows_to_retry:
            self._parts_to_retry.append(number)

    def _list_parts(self) -> dict[int, int]:
        """Returns the size of each of the shard's parts, by number."""
        pattern = re.compile(rf"{self._prefix}(\d{{6,}}){re.escape(self._format.suffix)}")
        matches = ((pattern.fullmatch(name), size) for name, size in sorted(self._location.sizes().items()))
        return {int(match[1]): size for match, size in matches if match}

    def _read_part(self, sizes: dict[int, int], number: int) -> list[Entry | None]:
        with self._reading(number), RangeReader(self._location / self._name(number), sizes[number]) as file:
            return self._format.read_part(file)

    def _drop_errors(self, number: int) -> None:
        """Rewrites a part without its failed rows, which are then missing like any other. It stays even if empty."""
        location = self._location / self._name(number)
        with self._reading(number):
            content = self._format.without_errors(location.read())
        location.overwrite(content)

    @contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # from the store, or from Parquet
            raise OutputError(
                f"cannot read {self._location / self._name(number)}: {cause_of(error)}. "
                "Run the same command again, or delete that part if it is damaged"
            ) from error
        except (ValueError, pyarrow.ArrowException) as error:
            raise self._unreadable(number, cause_of(error)) from error

    def _unreadable(self, number: int, cause: str) -> InvalidInputError:
        part = self._location / self._name(number)
        return InvalidInputError(f"cannot resume from {part} ({cause}): restore it, or delete it to run its rows again")

    def _another_job(self) -> OutputError:
        return OutputError(f"another job is writing {self._location}: give each worker a --shard of its own")
