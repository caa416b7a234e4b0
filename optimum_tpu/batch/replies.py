"""Reads what a row or a job asks of the reply's form: how many, under which schema, and with which tools."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from optimum_tpu.batch.parameters import boolean, converted, whole_number
from optimum_tpu.batch.values import from_json, is_blank, is_list_of_objects
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation, Tool, ToolChoice
from optimum_tpu.text.schemas import NO_ARGUMENTS, Json, closed

MAX_CHOICES = 128
# An object with none of these is an example of an answer. As a schema it would allow anything.
_SCHEMA_KEYWORDS = frozenset("type properties required items enum const pattern $ref anyOf oneOf allOf".split())


@dataclass(frozen=True)
class ReplyOptions:
    """The form that a reply is asked to have.

    None leaves an option to its default. Schemas are kept as JSON, so that equal options can share a grammar.
    """

    n: int | None = None
    json_schema: str | None = None
    tools: str | None = None  # a list of the fields of `Tool`
    tool_choice: str | None = None  # auto, none, required, or a function's name
    parallel_tool_calls: bool | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def overridden_by(self, other: Self) -> Self:
        overrides = other.given()
        return replace(self, **overrides) if overrides else self

    @property
    def schema(self) -> Json | None:
        return None if self.json_schema is None else json.loads(self.json_schema)

    @property
    def asks_for_tools(self) -> bool:
        return self.tool_choice != "none" if self.tools else self.tool_choice not in (None, "auto", "none")

    def applied_to(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with the tools."""
        if not self.asks_for_tools:
            return conversation
        choice: ToolChoice = "auto" if self.tool_choice in (None, "auto") else "required"
        return replace(
            conversation,
            tools=[Tool(**fields) for fields in json.loads(self.tools or "[]")],
            tool_choice=choice,
            required_tool=None if self.tool_choice in (None, "auto", "required") else self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
        )


# Each of the next functions returns an option's value, or raises a ValueError that says what was expected.


def _choices(value: Any) -> int:
    count = whole_number(value)
    if not 1 <= count <= MAX_CHOICES:
        raise ValueError(f"1 to {MAX_CHOICES}")
    return count


def _json_schema(value: Any) -> str:
    """Returns a schema's JSON. It may be given as it is, or wrapped with a name as OpenAI has it."""
    schema = from_json(value)
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict) and _SCHEMA_KEYWORDS.isdisjoint(schema):
        schema = closed(schema["schema"]) if schema.get("strict") else schema["schema"]
    if not isinstance(schema, dict) or (schema and _SCHEMA_KEYWORDS.isdisjoint(schema)):
        raise ValueError('a JSON schema, such as {"type": "object", "properties": ...}')
    return _dumped(schema)


def _response_format(value: Any) -> str | None:
    match from_json(value):
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": schema} | {"type": "json_object", "schema": schema}:
            return _json_schema(schema)
        case {"type": "json_object"} as given if len(given) == 1:
            return _json_schema({"type": "object"})
    raise ValueError("of the type text, json_object or json_schema, as OpenAI spells them")


def _tools(value: Any) -> str | None:
    tools = from_json(value)
    if not is_list_of_objects(tools):
        raise ValueError("a list of functions")
    return _dumped([asdict(_tool(tool)) for tool in tools]) if tools else None


def _tool(tool: Mapping[str, Any]) -> Tool:
    function = tool.get("function", tool)
    if tool.get("type", "function") == "function" and isinstance(function, Mapping):
        name = function.get("name")
        description = function.get("description") or ""
        parameters = from_json(function.get("parameters")) or NO_ARGUMENTS
        if name and isinstance(name, str) and isinstance(description, str) and isinstance(parameters, dict):
            return Tool(name, description, parameters, bool(function.get("strict")))
    raise ValueError("a list of functions, each with a `name`, and a schema as its `parameters`")


def _tool_choice(value: Any) -> str:
    match from_json(value):
        case str(name) | {"function": {"name": str(name)}}:
            return name.strip()
    raise ValueError("auto, none, required, or a function")


def _dumped(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise ValueError("JSON") from None


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "n": _choices,
    "json_schema": _json_schema,
    "response_format": _response_format,
    "tools": _tools,
    "tool_choice": _tool_choice,
    "parallel_tool_calls": boolean,
}
REPLY_NAMES = frozenset(_CONVERTERS)


def take_reply_options(fields: dict[str, Any]) -> ReplyOptions:
    """Removes the options from the fields and returns them, or refuses one by name."""
    given = {name: fields.pop(name) for name in _CONVERTERS if name in fields}
    values = {name: converted(name, x, _CONVERTERS[name]) for name, x in given.items() if not is_blank(x)}
    schema = values.pop("response_format", None)
    if schema and values.setdefault("json_schema", schema) != schema:
        raise InvalidInputError("`response_format` contradicts `json_schema`: keep one")
    return ReplyOptions(**values)
