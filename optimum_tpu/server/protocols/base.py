"""What the protocols share: the base of all bodies, the types of their fields, and the spelling of a grammar."""

from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from optimum_tpu.engine.request import MAX_TOP_LOGPROBS
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.parsing import parse_json
from optimum_tpu.server.settings import MAX_STOP_CHARACTERS
from optimum_tpu.text.schemas import GrammarSource, Json, closed


def refused_if_set(reason: str) -> AfterValidator:
    """Returns the validator of a field that clients may send only when it is switched off."""

    def check(value: Any) -> Any:
        if value:
            raise ValueError(f"not supported: {reason}")
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TopK = Annotated[int, Field(ge=-1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Text = Annotated[str, Field(min_length=1)]
TokenIds = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]
OneOrMorePrompts = Text | TokenIds | Annotated[list[Text | TokenIds], Field(min_length=1, fail_fast=True)]
ModelName = Annotated[str | None, Field(description="An adapter's name, or the model's. Without adapters, any will do")]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(fail_fast=True), BeforeValidator(_as_list)]


def each_prompt(prompts: Any) -> list[str | list[int]]:
    """Returns `OneOrMorePrompts` as a list, even if there is only one."""
    is_single = isinstance(prompts, str) or isinstance(prompts[0], int)
    return [prompts] if is_single else prompts


class Body(BaseModel):
    """A JSON object that a client sends. A field that it does not declare is refused by name."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _select_fields(cls, value: Any) -> Any:
        """Leaves out the fields that are null, as clients send every unused one.

        Of the unknown fields only the first is left to be refused, since pydantic would write an error for each.
        """
        if not isinstance(value, dict):
            return value
        names: Iterable[str] = value
        known = _field_names(cls)
        if cls.model_config.get("extra") == "forbid" and not known.issuperset(value):
            unknown = (name for name, field in value.items() if name not in known and field is not None)
            names = [*known, *islice(unknown, 1)]
        return {name: value[name] for name in names if value.get(name) is not None}


@cache
def _field_names(body: type[Body]) -> frozenset[str]:
    """Returns the keys that a body takes."""
    names: set[str] = set()
    for name, field in body.model_fields.items():
        alias = field.validation_alias or name
        names.update(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
    return frozenset(names)


class ResponseFormat(Body):
    """TGI's `grammar` and OpenAI's `response_format`. Clients mix the two spellings."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: Json | str | None = None
    json_schema: Json | None = None
    bare_schema: Json | None = Field(None, alias="schema")  # a model has a method of that name

    def source(self) -> GrammarSource | None:
        """Returns a JSON schema, a regular expression, or None for free text."""
        given = self.value if self.json_schema is None else self.json_schema
        if self.bare_schema is not None:
            if given is not None or self.type in ("text", "regex"):
                raise self._takes("no `schema`" if given is None else "one of `schema`, `json_schema` and `value`")
            return self.bare_schema
        if self.type == "text":
            if given is not None:
                raise self._takes("no `value`")
            return None
        if self.type == "regex":
            if not isinstance(given, str):
                raise self._takes("a string as `value`")
            return given
        if self.type == "json_object" and given is None:
            return {"type": "object"}
        return self._schema(given)

    def _schema(self, given: Json | str | None) -> Json:
        schema = self._parsed(given) if isinstance(given, str) else given
        is_wrapped = self.type == "json_schema"
        is_strict = False
        if is_wrapped and isinstance(schema, dict):
            is_strict = bool(schema.get("strict"))
            schema = schema.get("schema")
        if not isinstance(schema, dict):
            raise self._takes("an object with a `schema`" if is_wrapped else "a schema as `value`")
        return closed(schema) if is_strict else schema

    def _parsed(self, text: str) -> Any:
        """Returns a schema that was sent as a string of JSON. An empty string is an empty schema."""
        try:
            return parse_json(text or "{}")
        except InvalidInputError:
            raise
        except ValueError:
            raise self._takes("a schema, and the string is not JSON") from None

    def _takes(self, what: str) -> InvalidInputError:
        return InvalidInputError(f"a grammar of type {self.type} takes {what}")
