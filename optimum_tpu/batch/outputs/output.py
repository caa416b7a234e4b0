"""What every output has. Its results are the only record of progress, so no kill can put the two out of step."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from optimum_tpu.batch.readers.inputs import UNKNOWN_END
from optimum_tpu.batch.storage import cause_of
from optimum_tpu.batch.summary import Entry, Summary
from optimum_tpu.errors import OptimumTPUError

Result = dict[str, Any]  # a line or a row of the output
START_AGAIN = "choose another output, or delete this one to start again"


class OutputError(OptimumTPUError, OSError):
    """The output cannot be written."""


class Progress:
    """The rows that an output holds."""

    def __init__(self, total: int | None) -> None:
        self.summary = Summary()
        self._end = UNKNOWN_END if total is None else total
        self._done = bytearray()  # by position

    def has(self, position: int) -> bool:
        return position < len(self._done) and bool(self._done[position])

    def can_take(self, entry: Entry) -> bool:
        return 0 <= entry.position < self._end and not self.has(entry.position)

    def add(self, entry: Entry) -> None:
        self._done.extend(bytes(max(0, entry.position + 1 - len(self._done))))
        self._done[entry.position] = True
        self.summary.add(entry)


class Output(Protocol):
    progress: Progress
    version: int  # of its manifest

    def append(self, result: Result) -> None: ...

    def close(self) -> None: ...


@contextmanager
def explained(name: object, progress: Progress) -> Iterator[None]:
    """Turns a failure to write into an error that says what is kept."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        message = f"cannot write {name}: {cause_of(error)}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += f". Its {progress.summary.rows} rows are kept: make room, then run the same command to resume"
        elif progress.summary.rows:
            message += f". Its {progress.summary.rows} rows are kept: run the same command to resume"
        raise OutputError(message) from error
