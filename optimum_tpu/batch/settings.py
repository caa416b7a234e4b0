"""What a job is asked to do, apart from its model and its files."""

import dataclasses
import hashlib
import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from optimum_tpu.batch.fields import Fields, Work
from optimum_tpu.batch.parameters import STOP_NAMES, read_parameters, stop_from_text
from optimum_tpu.batch.replies import ReplyOptions, take_reply_options
from optimum_tpu.batch.templates import Template
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import BASE_ADAPTER
from optimum_tpu.text.parameters import GenerationParameters

FORMATS = ("json", "csv", "unquoted-tsv", "parquet", "text")
OUTPUT_FORMATS = ("jsonl", "parquet", "openai")
_NOT_KEYWORDS = ("parameters", "reply", "ignored_fields", "adapters")
_NOT_RECORDED = ("output_format", "retry_errors")  # a manifest has a place of its own for the first
_EMBEDDING_OPTIONS = ("prompt_name", "dimensions", "truncate")
_WITHOUT_EFFECT = {"n": 1, "tool_choice": "none"}


@dataclass(frozen=True)
class JobAdapters:
    base_name: str  # by which an OpenAI line asks for none
    default: str | None = None  # for a row that names none

    def chosen_by(self, name: str | None) -> str | None:
        if name is None:
            return self.default
        return None if name in (self.base_name, BASE_ADAPTER) else name


@dataclass(frozen=True)
class Settings:
    column: str | None = None
    template: str | None = None
    system: str | None = None
    id_column: str | None = None
    keep: tuple[str, ...] = ()
    format: str | None = None
    encoding: str | None = None
    output_format: str | None = None
    chat: bool = False
    chat_template: str | None = None  # its text
    score: bool = False
    embed: bool = False
    prompt_name: str | None = None  # this and the next two are options of an embedding
    dimensions: int | None = None
    truncate: bool = False
    shard: tuple[int, int] = (0, 1)  # the job's index, and the number of shards
    retry_errors: bool = False
    parameters: GenerationParameters = field(default_factory=GenerationParameters)  # a row's own override them
    reply: ReplyOptions = field(default_factory=ReplyOptions)  # likewise
    ignored_fields: frozenset[str] = frozenset()  # which meant nothing to the release that began the job
    adapters: JobAdapters | None = None  # if the model has any

    @classmethod
    def of(cls, adapters: JobAdapters | None = None, /, **keywords: Any) -> "Settings":
        """Returns the settings for a job's keywords. Those that are not fields are options that a row may have too.

        They are read like a table's cells. Manifests record the outcome, so it must stay the same for every keyword.
        """
        own = {name: keywords.pop(name, None) for name in _own_defaults()}
        given = {name: value for name, value in own.items() if value is not None}
        keep = given.get("keep")
        if isinstance(keep, str):
            given["keep"] = (keep,)
        elif isinstance(keep, list):
            given["keep"] = tuple(keep)
        for name in keywords.keys() & STOP_NAMES:
            keywords[name] = stop_from_text(keywords[name])
        if keywords.get("json_schema") == "":  # as from a shell variable that is not set
            raise InvalidInputError("`json_schema` is empty")
        reply = take_reply_options(keywords)
        return cls(**given, parameters=read_parameters(keywords), reply=reply, adapters=adapters)

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()
        _ = self.parsed_template  # refuses a bad template now

    def _check_values(self) -> None:
        match self.shard:
            case (int(index), int(count)) if 0 <= index < count:
                pass
            case _:
                raise InvalidInputError(f"a shard is I of N, with I from 0 to N - 1, not {self.shard!r}")
        for name, choices in {"format": FORMATS, "output_format": OUTPUT_FORMATS}.items():
            if getattr(self, name) not in (None, *choices):
                raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InvalidInputError(f"{self.encoding!r} is not a text encoding: try cp1252 or utf-8") from None
        for name in ("column", "chat_template", "template", "system", "id_column", "prompt_name"):
            if not isinstance(getattr(self, name), str | None):
                raise InvalidInputError(f"`{name}` must be text")
        if self.dimensions is not None and (type(self.dimensions) is not int or self.dimensions < 1):
            raise InvalidInputError(f"`dimensions` must be a positive integer, not {self.dimensions!r}")
        if not (isinstance(self.keep, tuple) and all(isinstance(name, str) for name in self.keep)):
            raise InvalidInputError("`keep` must be a list of the names of fields")

    def _check_combinations(self) -> None:
        if self.work != "generate" and (given := list(self._generation_options())):
            raise InvalidInputError(f"`{given[0]}` has no effect with `{self.work}`: remove one of them")
        if self.embed and (given := [name for name in ("score", "chat", "system") if getattr(self, name)]):
            raise InvalidInputError(f"`{given[0]}` has no effect with `embed`: remove one of them")
        if not self.embed and (given := [name for name in _EMBEDDING_OPTIONS if getattr(self, name)]):
            raise InvalidInputError(f"`{given[0]}` needs `embed`")
        if self.template is not None and self.column:
            raise InvalidInputError("`template` and `column` both say what the prompt is: remove one of them")
        if self.reply.json_schema and self.parameters.min_new_tokens:
            raise InvalidInputError("`min_new_tokens` cannot be used with a `json_schema`, which ends the text")
        if self.output_format == "openai" and (self.score or self.keep):
            name = "score" if self.score else "keep"
            raise InvalidInputError(f"OpenAI's lines have no place for `{name}`: choose another output_format")

    @cached_property
    def parsed_template(self) -> Template | None:
        return None if self.template is None else Template.parse(self.template)

    @cached_property
    def fields(self) -> Fields:
        in_template = self.parsed_template.names if self.parsed_template else ()
        return Fields(
            column=self.column,
            in_template=in_template,
            id_column=self.id_column,
            kept=self.keep,
            work=self.work,
            ignored=self.ignored_fields,
            has_adapters=self.adapters is not None,
        )

    @property
    def work(self) -> Work:
        if self.embed:
            return "embed"
        return "score" if self.score else "generate"

    @property
    def is_chat(self) -> bool:
        """Whether a plain prompt becomes a user's message."""
        return self.chat or self.system is not None

    def given(self) -> dict[str, Any]:
        """Returns what differs from the defaults, so that a new setting leaves older outputs resumable."""
        defaults = {name: default for name, default in _own_defaults().items() if name not in _NOT_RECORDED}
        own = {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}
        if self.chat_template is not None:
            own["chat_template"] = f"sha256:{hashlib.sha256(self.chat_template.encode()).hexdigest()}"
        return self._generation_options() | own

    def _generation_options(self) -> dict[str, Any]:
        reply = self.reply.given()
        return self.parameters.given() | {name: x for name, x in reply.items() if x != _WITHOUT_EFFECT.get(name)}


def _own_defaults() -> dict[str, Any]:
    """Returns the default of each setting that a row cannot have."""
    return {x.name: x.default for x in dataclasses.fields(Settings) if x.name not in _NOT_KEYWORDS}
