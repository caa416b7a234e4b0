"""The output file. Its lines are the only record of progress, so no kill can put the two out of step."""

import errno
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.errors import InvalidInputError, OptimumTPUError

Result = dict[str, Any]  # a line of the output
_SYNC_SECONDS = 5  # a machine that vanishes loses the rows since the last sync, and the next run does them again
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # JSON allows them, yet readers split there


class OutputError(OptimumTPUError, OSError):
    """The output cannot be written."""


class Output:
    """A job's output, new or resumed. It holds a lock on the file until it is closed."""

    def __init__(self, path: Path, manifest: Manifest, inputs: Sequence[Path]) -> None:
        self.path = path
        self.done = bytearray(manifest.rows)  # by position
        self.rows = 0
        self.failures = 0
        self._manifest_path = Path(f"{path}.job")
        with self._explained():
            self._check_paths(inputs)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                self._lock()
                self._begin_or_resume(manifest)
            except BaseException:
                os.close(self._descriptor)
                raise
        self._sync_time = time.monotonic()

    def append(self, result: Mapping[str, Any]) -> None:
        text = json.dumps(result, ensure_ascii=False, allow_nan=False).translate(_LINE_BREAKS)
        unwritten = text.encode(errors="backslashreplace") + b"\n"  # which spells a lone surrogate as JSON does
        with self._explained():
            while unwritten:
                written = os.write(self._descriptor, unwritten)
                unwritten = unwritten[written:]
            if time.monotonic() - self._sync_time > _SYNC_SECONDS:
                os.fsync(self._descriptor)
                self._sync_time = time.monotonic()
        self._count(result)

    def close(self) -> None:
        with self._explained():
            try:
                os.fsync(self._descriptor)
            finally:
                os.close(self._descriptor)

    def _check_paths(self, inputs: Sequence[Path]) -> None:
        for path in (self.path, self._manifest_path):
            if not path.exists():
                continue
            if any(path.samefile(input) for input in inputs):
                raise InvalidInputError(f"{path} is one of the inputs: choose another output")
            if not path.is_file():
                raise InvalidInputError(f"{path} is not a regular file, which a job needs in order to resume")

    def _lock(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"another job is writing {self.path}: give each worker an output of its own") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # some mounts have no locks
                raise

    def _begin_or_resume(self, manifest: Manifest) -> None:
        if os.fstat(self._descriptor).st_size:
            self._check_same_job(manifest)
            self._recover()
        else:
            manifest.write(self._manifest_path)
            _sync_folder(self.path.parent)

    def _check_same_job(self, manifest: Manifest) -> None:
        way_out = "choose another output, or delete this one to start again"
        if not self._manifest_path.exists():
            raise InvalidInputError(f"{self.path} exists, with no {self._manifest_path.name} to resume from: {way_out}")
        if difference := manifest.difference(Manifest.read(self._manifest_path)):
            raise InvalidInputError(f"{self.path} was written with {difference}: {way_out}")

    def _recover(self) -> None:
        """Counts the rows that the file has, and cuts it off at the first line that was not written whole."""
        whole_bytes = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                # A kill leaves half a line. A power cut can leave zeros where blocks had not reached the disk.
                if not line.endswith(b"\n") or b"\0" in line:
                    os.ftruncate(self._descriptor, whole_bytes)
                    return
                whole_bytes += len(line)
                if line.strip():
                    self._count(self._parse(line, number))

    def _parse(self, line: bytes, number: int) -> Mapping[str, Any]:
        """Returns the result on a line, or refuses a line that is no new result of this job."""
        with suppress(ValueError):
            result = json.loads(line)
            match result:
                case {"row": int(row)} if 0 <= row < len(self.done) and not self.done[row]:
                    return result
        raise InvalidInputError(
            f"{self.path}, line {number} is not a result of this job, or repeats one: delete the line and run again"
        )

    def _count(self, result: Mapping[str, Any]) -> None:
        self.done[result["row"]] = True
        self.rows += 1
        if "error" in result:
            self.failures += 1

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns a failure to write into an error that says what is kept."""
        try:
            yield
        except OutputError:
            raise
        except OSError as error:
            message = f"cannot write {self.path}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                message += f". Its {self.rows} rows are kept: make room, then run the same command to resume"
            raise OutputError(message) from error


def _sync_folder(folder: Path) -> None:
    """Writes a folder's entries to the disk, where the file system can, so that no power cut loses the manifest."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
