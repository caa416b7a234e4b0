"""What a job is asked to do, apart from its model and its files."""

import hashlib
import io
from dataclasses import dataclass, field, fields
from typing import Any

from optimum_tpu.batch.parameters import STOP_NAMES, read_parameters, stop_from_text
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.parameters import GenerationParameters

FORMATS = ("json", "csv", "unquoted-tsv", "parquet", "text")


@dataclass(frozen=True)
class Settings:
    column: str | None = None
    format: str | None = None
    encoding: str | None = None
    chat: bool = False
    chat_template: str | None = None  # its text
    score: bool = False
    shard: tuple[int, int] = (0, 1)  # the job's index, and the number of shards
    parameters: GenerationParameters = field(default_factory=GenerationParameters)  # a row's own override them

    @classmethod
    def of(cls, **keywords: Any) -> "Settings":
        """Returns the settings for a job's keywords. Those that are not fields are generation parameters.

        They are read like a table's cells. Manifests record the outcome, so it must stay the same for every keyword.
        """
        own = {name: keywords.pop(name, None) for name in _own_defaults()}
        given = {name: value for name, value in own.items() if value is not None}
        for name in keywords.keys() & STOP_NAMES:
            keywords[name] = stop_from_text(keywords[name])
        return cls(**given, parameters=read_parameters(keywords))

    def __post_init__(self) -> None:
        match self.shard:
            case (int(index), int(count)) if 0 <= index < count:
                pass
            case _:
                raise InvalidInputError(f"a shard is I of N, with I from 0 to N - 1, not {self.shard!r}")
        if self.format not in (None, *FORMATS):
            raise InvalidInputError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InvalidInputError(f"{self.encoding!r} is not a text encoding: try cp1252 or utf-8") from None
        if not isinstance(self.chat_template, str | None):
            raise InvalidInputError("`chat_template` must be the text of a template")
        if self.score and (given := list(self.parameters.given())):
            raise InvalidInputError(f"`{given[0]}` has no effect with `score`: remove one of them")

    def owns(self, position: int) -> bool:
        """Whether the row at this position is in the job's shard."""
        index, count = self.shard
        return position % count == index

    def owned_rows(self, rows: int) -> int:
        """Returns how many of the first `rows` rows are in the job's shard."""
        index, count = self.shard
        return len(range(index, rows, count))

    def given(self) -> dict[str, Any]:
        """Returns what differs from the defaults, so that a new setting leaves older outputs resumable."""
        own = {name: getattr(self, name) for name, default in _own_defaults().items() if getattr(self, name) != default}
        if self.chat_template is not None:
            own["chat_template"] = f"sha256:{hashlib.sha256(self.chat_template.encode()).hexdigest()}"
        return self.parameters.given() | own


def _own_defaults() -> dict[str, Any]:
    """Returns the default of each setting that is not a generation parameter."""
    return {setting.name: setting.default for setting in fields(Settings) if setting.name != "parameters"}
