"""A row as a reader finds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from optimum_tpu.batch.fields import Fields


@dataclass(frozen=True)
class Record:
    place: str  # the file and the line, for messages
    value: Any = None  # a mapping of fields, or a bare prompt
    problem: str | None = None  # why it could not be read
    from_table: bool = False  # a column has one type, so a cell may spell a list as JSON
    is_padded: bool = False  # an object has every key that any in its column has, with None for those that it lacks

    def has_prompt(self, fields: Fields) -> bool:
        if isinstance(self.value, Mapping):
            return fields.has_prompt(self.value)
        return isinstance(self.value, str) and fields.has_prompt(fields.prompt[:1])
