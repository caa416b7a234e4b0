"""What an output needs of its format."""

from collections.abc import Mapping
from typing import Any, Protocol

from optimum_tpu.batch.outcomes import Outcome
from optimum_tpu.batch.outputs.output import Result
from optimum_tpu.batch.summary import Entry


class PartWriter(Protocol):
    """Gathers results in memory. If it is interrupted it may lose one, but never repeats one."""

    size: int  # in bytes, roughly

    def add(self, result: Result) -> None: ...

    def content(self) -> bytes: ...


class Format(Protocol):
    suffix: str  # of a part's name

    def result(self, outcome: Outcome) -> Result: ...

    def entry(self, result: Mapping[str, Any]) -> Entry | None:
        """Returns what a job needs to know of a result, or None if this is not a result."""

    def new_part(self) -> PartWriter: ...

    def read_part(self, file: Any) -> list[Entry | None]:
        """Returns the entry of each result in a part."""

    def without_errors(self, content: bytes) -> bytes:
        """Returns a part without its failed rows. Raises unless it can read all of it."""
