"""An output that is one file of JSON lines on a disk, to which each result is appended."""

import errno
import fcntl
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.outputs.lines import LineFormat, as_line
from optimum_tpu.batch.outputs.output import START_AGAIN, OutputError, Progress, Result, explained
from optimum_tpu.batch.storage import sync_folder
from optimum_tpu.errors import InvalidInputError

_SYNC_SECONDS = 5  # a machine that vanishes loses the rows since the last sync, and the next run does them again
_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND
# A power cut can leave a run of zeros where blocks had not reached the disk. UTF-16 has many runs in a line.
_ZEROED_LINE = re.compile(rb"(\{[^\0]*)?\0{2,}+[^\0]*|(\{[^\0]*)?\0")
_BEGUN_LINE = re.compile(rb'\{("[^\0-\x1f]*)?')


def manifest_beside(path: Path) -> Path:
    return Path(f"{path}.job")


class OutputFile:
    """A job's output, new or resumed. It holds a lock on the file until it is closed."""

    def __init__(
        self, path: Path, manifest: Manifest, format: LineFormat, inputs: Sequence[Path], retry_errors: bool = False
    ) -> None:
        self.progress = Progress(manifest.rows)
        self.version = manifest.version
        self._path = path
        self._format = format
        self._retry_errors = retry_errors
        self._has_rows_to_retry = False  # they stay in the file until there is a new result
        with explained(path, self.progress), ExitStack() as self._descriptors:
            self._check_paths(inputs)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = self._open_and_lock(path)
            self._begin_or_resume(manifest)
            self._descriptors = self._descriptors.pop_all()
        self._sync_time = time.monotonic()

    def append(self, result: Result) -> None:
        with explained(self._path, self.progress):
            if self._has_rows_to_retry:
                self._rewrite_without(lambda _, line: self._format.has_error(line))
                self._has_rows_to_retry = False
            self._write(as_line(result))
            if time.monotonic() - self._sync_time > _SYNC_SECONDS:
                os.fsync(self._descriptor)
                self._sync_time = time.monotonic()
        entry = self._format.entry(result)
        assert entry
        self.progress.add(entry)

    def close(self) -> None:
        with explained(self._path, self.progress), self._descriptors:
            os.fsync(self._descriptor)

    def _write(self, content: bytes) -> None:
        while content:
            content = content[os.write(self._descriptor, content) :]

    def _check_paths(self, inputs: Sequence[Path]) -> None:
        for path in (self._path, manifest_beside(self._path)):
            if not path.exists():
                continue
            if any(path.samefile(input) for input in inputs):
                raise InvalidInputError(f"{path} is one of the inputs: choose another output")
            if not path.is_file():
                raise InvalidInputError(f"{path} is not a regular file, which a job needs in order to resume")

    def _open_and_lock(self, path: Path) -> int:
        descriptor = os.open(path, _APPENDING, 0o666)
        self._descriptors.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"another job is writing {self._path}: give each worker an output of its own") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # some mounts have no locks
                raise
        return descriptor

    def _begin_or_resume(self, manifest: Manifest) -> None:
        path = manifest_beside(self._path)
        if os.fstat(self._descriptor).st_size:
            self._check_same_job(manifest, path)
            self._recover()
            return
        with path.open("wb") as file:  # it is only trusted once the output has a row, by when it is whole
            file.write(manifest.content())
            file.flush()
            os.fsync(file.fileno())
        sync_folder(path.parent)

    def _check_same_job(self, manifest: Manifest, path: Path) -> None:
        if not path.exists():
            raise InvalidInputError(f"{self._path} exists, with no {path.name} to resume from: {START_AGAIN}")
        earlier = Manifest.parse(path.read_bytes(), str(path))
        if difference := manifest.difference(earlier, self._retry_errors):
            raise InvalidInputError(f"{self._path} was written with {difference}: {START_AGAIN}")
        self.version = earlier.version

    def _recover(self) -> None:
        """Counts the file's rows. Only once it has read them all does it remove the lines that a crash has torn."""
        dropped = set()
        number = 0
        line = b""
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not self._take(line, number):
                    dropped.add(number)
        if dropped == {number}:  # as after a kill. This needs no room on a disk that may be full.
            os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - len(line))
        elif dropped:
            self._rewrite_without(lambda number, _: number in dropped)
        if number not in dropped and not line.endswith(b"\n"):
            self._write(b"\n")

    def _take(self, line: bytes, number: int) -> bool:
        """Counts a line and returns whether it stays, or refuses one that neither this job nor a crash has written."""
        entry = self._format.read_line(line)
        if entry and self.progress.can_take(entry):
            if entry.error is not None and self._retry_errors:
                self._has_rows_to_retry = True
            else:
                self.progress.add(entry)
            return True
        if not line.strip():
            return True
        if _is_torn(line):
            return False
        raise InvalidInputError(
            f"{self._path}, line {number} is not a result of this job, or repeats one: "
            "delete the line, or save the file as JSON Lines in UTF-8 if it was converted"
        )

    def _rewrite_without(self, is_dropped: Callable[[int, bytes], bool]) -> None:
        """Removes lines by replacing the file. The new one is locked before it has the name, and the old stays so."""
        target = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as folder:
            temporary = Path(folder, target.name)
            with target.open("rb") as old, temporary.open("wb") as new:
                new.writelines(line for number, line in enumerate(old, 1) if not is_dropped(number, line))
            shutil.copymode(target, temporary)
            self._descriptor = self._open_and_lock(temporary)
            os.fsync(self._descriptor)
            temporary.replace(target)
        sync_folder(target.parent)


def _is_torn(line: bytes) -> bool:
    """Whether a line is what a crash leaves: one with a run of zeros, or a last one whose object is never closed."""
    if _ZEROED_LINE.fullmatch(line):
        return True
    with suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
        return False
    return bool(_BEGUN_LINE.fullmatch(line))
