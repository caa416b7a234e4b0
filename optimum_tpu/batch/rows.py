"""Makes sense of a record: its id, its prompt or conversation, and its own parameters."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from optimum_tpu.batch import parameters
from optimum_tpu.batch.readers.records import Record, canonical, no_prompt, prompt_names
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError

_ENVELOPE = ("id", "custom_id", "url", "body", "parameters")
_NAMES = parameters.NAMES | {*_ENVELOPE, "completion"}
# Fields of an OpenAI request that have no bearing on the text. The job, not the row, chooses the model.
_MOOT = (
    "model user metadata store stream stream_options service_tier safety_identifier "
    "prompt_cache_key prompt_cache_options prompt_cache_retention"
).split()


@dataclass(frozen=True)
class Row:
    prompt: str | list[dict[str, Any]]
    parameters: Mapping[str, Any]
    completion: str | None = None  # when scoring, the text to score after the prompt


def is_used(name: str, column: str | None) -> bool:
    return canonical(name) in _NAMES or canonical(name) in prompt_names(column)


def has_prompt(record: Record, column: str | None) -> bool:
    if not isinstance(record.value, Mapping):
        return isinstance(record.value, str)
    names = {canonical(str(name)) for name in record.value}
    return bool(names.intersection(prompt_names(column))) or names >= {"custom_id", "body"}


def read_id(record: Record, position: int) -> str | int | float:
    """Never fails, since a bad row needs an id too."""
    with suppress(InvalidInputError):
        fields = _fields(record, None, ("id", "custom_id"))
        id = fields.get("custom_id", fields.get("id", position))
        if isinstance(id, Integral):
            return int(id)
        return id if isinstance(id, float) and math.isfinite(id) else str(id)
    return position


def read_row(record: Record, settings: Settings) -> Row:
    if record.problem:
        raise InvalidInputError(record.problem)
    names = prompt_names(settings.column)
    fields = _fields(record, names[0], _NAMES.union(names))
    if "custom_id" in fields and "body" in fields and "body" not in names:
        fields, names = _openai_body(fields), prompt_names(None)
    else:
        nested = _object(fields, "parameters") if "parameters" in fields else {}
        fields = {name: value for name, value in fields.items() if name in names or name not in _ENVELOPE} | nested
    present = [name for name in names if name in fields]
    if not present:
        found = record.value if isinstance(record.value, Mapping) else {}
        raise InvalidInputError(no_prompt(settings.column, (name for name in found if _is_set(found[name]))))
    if len(present) > 1:
        raise InvalidInputError("there is both a `prompt` and `messages`: choose one with --column")
    prompt, completion = _prompt(present[0], fields.pop(present[0])), fields.pop("completion", None)
    if settings.chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not settings.score:
        return Row(prompt, parameters.read_parameters(fields))
    if not isinstance(completion, str | None):
        raise InvalidInputError(f"`completion` must be text, not {completion!r:.80}")
    return Row(prompt, {}, completion)


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and not value)


def _fields(record: Record, bare: str | None, wanted: Collection[str]) -> dict[str, Any]:
    """The `wanted` fields that have a value. A record that is only a string is the field `bare`."""
    value = {bare: record.value} if isinstance(record.value, str) else record.value
    if not isinstance(value, Mapping):
        raise InvalidInputError(f"a row must be an object or a string, not {value!r:.80}")
    fields = {}
    for spelling, field in value.items():
        if (name := canonical(str(spelling))) in wanted and _is_set(field):
            if name in fields:
                raise InvalidInputError(f"two fields are named `{name}`: rename one")
            fields[name] = field
    return fields


def _object(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := parameters.from_json(fields[name]), Mapping):
        raise InvalidInputError(f"`{name}` must be an object, not {value!r:.80}")
    return {key: field for key, field in value.items() if field is not None}


def _openai_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not str(url := fields.get("url", "/completions")).endswith("/completions"):
        raise InvalidInputError(f"`url` must be /v1/chat/completions or /v1/completions, not {url!r:.80}")
    return {name: value for name, value in _object(fields, "body").items() if name not in _MOOT}


def _prompt(name: str, value: Any) -> str | list[dict[str, Any]]:
    if name == "messages":
        value = parameters.from_json(value)
    elif isinstance(value, str):
        return value
    if not (isinstance(value, list) and value and all(isinstance(message, Mapping) for message in value)):
        expected = "a list of messages" if name == "messages" else "text, or a list of messages"
        raise InvalidInputError(f"`{name}` must be {expected}, not {value!r:.80}")
    return [_message(message) for message in value]


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    # Most templates would write a misspelt role into the prompt without a word.
    if not (isinstance(role, str) and role.isascii() and role.isidentifier() and role.islower()):
        raise InvalidInputError(f"a message's `role` must be a lower-case word such as `user`, not {role!r:.80}")
    if message.get("tool_calls"):
        raise InvalidInputError("`tool_calls` is not supported in a batch job")
    if isinstance(content, list) and all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidInputError(f"a message's `content` must be text, or a list of text parts, not {content!r:.80}")
    return {name: value for name, value in message.items() if value is not None} | {"content": content}
