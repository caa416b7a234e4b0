"""A row as a reader finds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from optimum_tpu.batch.fields import names_a_prompt


@dataclass(frozen=True)
class Record:
    place: str  # the file and the line, for messages
    value: Any = None  # a mapping of fields, or a bare prompt
    problem: str | None = None  # why it could not be read
    from_table: bool = False  # a column has one type, so a cell may spell a list as JSON

    def has_prompt(self, column: str | None) -> bool:
        if isinstance(self.value, Mapping):
            return names_a_prompt(self.value, column)
        return isinstance(self.value, str)
