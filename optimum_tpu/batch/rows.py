"""Makes sense of a record: its id, its prompt or conversation, and its own parameters."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from optimum_tpu.batch.fields import ENVELOPE_NAMES, canonical, no_prompt_message, prompt_names, used_names
from optimum_tpu.batch.parameters import STOP_NAMES, from_json, quoted, read_parameters, stop_from_text
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation, Message
from optimum_tpu.text.parameters import GenerationParameters

RowId = str | int | float
# Fields of an OpenAI request that have no bearing on the text. The job, not the row, chooses the model.
_IGNORED_OPENAI_FIELDS = (
    "model user metadata store stream stream_options service_tier safety_identifier "
    "prompt_cache_key prompt_cache_options prompt_cache_retention"
).split()


@dataclass(frozen=True)
class Row:
    prompt: str | Conversation
    parameters: GenerationParameters = field(default_factory=GenerationParameters)
    completion: str | None = None  # when scoring, the text to score after the prompt


def read_id(record: Record, position: int) -> RowId:
    """Returns the row's own id, or else its position. It never fails, since a bad row needs an id too."""
    if not isinstance(record.value, Mapping):
        return position
    try:
        fields = _wanted_fields(record.value, ("id", "custom_id"))
    except InvalidInputError:
        return position
    id = fields.get("custom_id", fields.get("id", position))
    if isinstance(id, Integral):
        return int(id)
    if isinstance(id, float) and math.isfinite(id):
        return id
    return str(id)


def read_row(record: Record, settings: Settings) -> Row:
    """Returns what a record asks for, or refuses it with the cause."""
    if record.problem:
        raise InvalidInputError(record.problem)
    names = prompt_names(settings.column)
    fields = _record_fields(record, settings.column)
    if "custom_id" in fields and "body" in fields and "body" not in names:
        fields = _openai_request(fields)
        names = prompt_names(None)
    else:
        fields = _unwrapped(fields, names)

    present = [name for name in names if name in fields]
    if not present:
        original = record.value if isinstance(record.value, Mapping) else {}
        found = [name for name, value in original.items() if _is_set(value)]
        raise InvalidInputError(no_prompt_message(settings.column, found))
    if len(present) > 1:
        raise InvalidInputError("there is both a `prompt` and `messages`: choose one with --column")
    (prompt_name,) = present
    prompt = _prompt(prompt_name, fields.pop(prompt_name))
    if settings.chat and isinstance(prompt, str):
        prompt = Conversation.from_user(prompt)

    completion = fields.pop("completion", None)
    if not settings.score:
        return Row(prompt, read_parameters(fields))
    if not isinstance(completion, str | None):
        raise InvalidInputError(f"`completion` must be text, not {quoted(completion)}")
    return Row(prompt, completion=completion)


def _is_set(value: Any) -> bool:
    is_empty_cell = isinstance(value, str) and not value
    return value is not None and not is_empty_cell


def _record_fields(record: Record, column: str | None) -> dict[str, Any]:
    """Returns the fields that a job reads. A record that is only a string is a prompt."""
    value = record.value
    if isinstance(value, str):
        value = {prompt_names(column)[0]: value}
    if not isinstance(value, Mapping):
        raise InvalidInputError(f"a row must be an object or a string, not {quoted(value)}")
    fields = _wanted_fields(value, used_names(column))
    if record.from_table:
        for name in fields.keys() & STOP_NAMES:
            fields[name] = stop_from_text(fields[name])
    return fields


def _wanted_fields(original: Mapping[Any, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Returns the `wanted` fields that have a value, under their canonical names."""
    fields = {}
    for spelling, value in original.items():
        name = canonical(str(spelling))
        if name in wanted and _is_set(value):
            if name in fields:
                raise InvalidInputError(f"two fields are named `{name}`: rename one")
            fields[name] = value
    return fields


def _unwrapped(fields: Mapping[str, Any], prompt_names: Collection[str]) -> dict[str, Any]:
    """Returns a row's prompt and parameters, with those in its `parameters` object among the others."""
    own = {name: value for name, value in fields.items() if name in prompt_names or name not in ENVELOPE_NAMES}
    nested = _nested_fields(fields, "parameters") if "parameters" in fields else {}
    return own | nested


def _openai_request(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the prompt and parameters of a line of an OpenAI batch file."""
    url = fields.get("url", "/completions")
    if not str(url).endswith("/completions"):
        raise InvalidInputError(f"`url` must be /v1/chat/completions or /v1/completions, not {quoted(url)}")
    body = _nested_fields(fields, "body")
    return {name: value for name, value in body.items() if name not in _IGNORED_OPENAI_FIELDS}


def _nested_fields(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns the fields with a value in the object `fields[name]`."""
    nested = from_json(fields[name])
    if not isinstance(nested, Mapping):
        raise InvalidInputError(f"`{name}` must be an object, not {quoted(nested)}")
    return {key: value for key, value in nested.items() if value is not None}


def _prompt(name: str, value: Any) -> str | Conversation:
    if name == "messages":
        value = from_json(value)
    elif isinstance(value, str):
        return value
    if not (_is_list_of_objects(value) and value):
        expected = "a list of messages" if name == "messages" else "text, or a list of messages"
        raise InvalidInputError(f"`{name}` must be {expected}, not {quoted(value)}")
    return Conversation([_message(message) for message in value])


def _message(message: Mapping[str, Any]) -> Message:
    fields = {name: value for name, value in message.items() if value is not None}
    role = fields.pop("role", None)
    content = fields.pop("content", None)
    # Most templates would write a misspelt role into the prompt without a word.
    if not (isinstance(role, str) and role.isascii() and role.isidentifier() and role.islower()):
        raise InvalidInputError(f"a message's `role` must be a lower-case word such as `user`, not {quoted(role)}")
    if fields.get("tool_calls"):
        raise InvalidInputError("`tool_calls` is not supported in a batch job")
    if _is_list_of_objects(content) and all(isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidInputError(f"a message's `content` must be text, or a list of text parts, not {quoted(content)}")
    return Message(role, content, other_fields=fields)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)
