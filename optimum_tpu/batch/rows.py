"""Makes sense of a record: its prompt or conversation, its own options, and what is copied to the output."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from optimum_tpu.batch.fields import Fields, canonical
from optimum_tpu.batch.messages import read_conversation, with_system
from optimum_tpu.batch.parameters import STOP_NAMES, converted, read_parameters, stop_from_text, whole_number
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.replies import ReplyOptions, take_reply_options
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.values import from_json, is_blank, is_list_of_objects, quoted, without_nulls
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.embedding import EmbeddingOptions
from optimum_tpu.text.escaping import FilledText
from optimum_tpu.text.parameters import GenerationParameters

Prompt = str | FilledText | Conversation
# Fields of an OpenAI request that have no bearing on the text. `model` has one only where it can name an adapter.
_IGNORED_OPENAI_FIELDS = (
    "model user metadata store stream stream_options service_tier safety_identifier "
    "prompt_cache_key prompt_cache_options prompt_cache_retention"
).split()


@dataclass(frozen=True)
class Row:
    prompt: Prompt
    parameters: GenerationParameters = field(default_factory=GenerationParameters)
    reply: ReplyOptions = field(default_factory=ReplyOptions)
    completion: str | None = None  # when scoring, the text to score after the prompt
    ignores_system: bool = False  # it has one, and no conversation to put it in
    adapter: str | None = None
    embedding: EmbeddingOptions = field(default_factory=EmbeddingOptions)


def read_id(record: Record, fields: Fields) -> Any:
    """Returns the row's own id, or None. It never fails, since a bad row needs an id too."""
    if not isinstance(record.value, Mapping):
        return None
    try:
        found = _with_values(_by_canonical_name(record.value, fields.id))
    except InvalidInputError:
        return None
    return next((found[name] for name in fields.id if name in found), None)


def read_kept(record: Record, fields: Fields) -> dict[str, Any]:
    """Returns the fields that are copied to the output, with None for one that the row lacks."""
    original = record.value if fields.kept and isinstance(record.value, Mapping) else {}
    values = {canonical(str(spelling)): value for spelling, value in original.items()}
    return {name: original.get(name, values.get(canonical(name))) for name in fields.kept}


def read_row(record: Record, settings: Settings) -> Row:
    """Returns what a record asks for, or refuses it with the cause."""
    if record.problem:
        raise InvalidInputError(record.problem)
    fields = settings.fields
    original = {fields.prompt[0]: record.value} if isinstance(record.value, str) else record.value
    if not isinstance(original, Mapping):
        raise InvalidInputError(f"a row must be an object or a string, not {quoted(original)}")
    used_names = {canonical(str(spelling)) for spelling in fields.used(original)}
    values = _by_canonical_name(original, used_names)
    is_openai_request = fields.is_openai_request(set(_with_values(values)))
    options = _openai_request(values, settings) if is_openai_request else _options(values, fields, record)
    if record.is_padded:
        options = without_nulls(options)
    prompt: Prompt
    if is_openai_request:
        prompt = _take_prompt(options, original, Fields())
    elif settings.template:
        prompt = _filled(values, original, settings)
    else:
        prompt = _take_prompt(options, original, fields)

    adapter = settings.adapters.chosen_by(_take_text(options, "adapter")) if settings.adapters else None
    row = _row_to_embed(prompt, options, settings) if settings.embed else _row_to_continue(prompt, options, settings)
    return replace(row, adapter=adapter) if adapter else row


def _take_text(options: dict[str, Any], name: str) -> str | None:
    value = options.pop(name, None)
    return None if is_blank(value) else str(value).strip()


def _row_to_embed(prompt: Prompt, options: dict[str, Any], settings: Settings) -> Row:
    if isinstance(prompt, Conversation):
        raise InvalidInputError("only a text can be embedded, and not `messages`")
    prompt_name = _take_text(options, "prompt_name") or settings.prompt_name
    dimensions = settings.dimensions
    if "dimensions" in options:  # as OpenAI's lines have it
        dimensions = converted("dimensions", options.pop("dimensions"), whole_number)
    if options.get("encoding_format") == "float":
        del options["encoding_format"]
    if options:
        raise InvalidInputError(f"`{next(iter(options))}` is not supported in a job that embeds: remove it")
    return Row(prompt, embedding=EmbeddingOptions(prompt_name, dimensions, settings.truncate))


def _row_to_continue(prompt: Prompt, options: dict[str, Any], settings: Settings) -> Row:
    """Returns a row whose text is generated or scored."""
    system = options.pop("system", None)
    system = None if is_blank(system) else system
    if settings.is_chat and not isinstance(prompt, Conversation):
        prompt = Conversation.from_user(str(prompt))
    if isinstance(prompt, Conversation):
        prompt = with_system(prompt, system, settings.system)
    ignores_system = system is not None and not isinstance(prompt, Conversation)

    completion = options.pop("completion", None)
    if not settings.score:
        reply = take_reply_options(options)
        return Row(prompt, read_parameters(options), reply, ignores_system=ignores_system)
    if not isinstance(completion, str | None):
        raise InvalidInputError(f"`completion` must be text, not {quoted(completion)}")
    return Row(prompt, completion=completion, ignores_system=ignores_system)


def _is_set(value: Any) -> bool:
    is_empty_cell = isinstance(value, str) and not value
    return value is not None and not is_empty_cell


def _with_values(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in values.items() if _is_set(value)}


def _by_canonical_name(original: Mapping[Any, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Returns the `wanted` fields that are not None, under their canonical names."""
    values: dict[str, Any] = {}
    for spelling, value in original.items():
        name = canonical(str(spelling))
        if name not in wanted or value is None:
            continue
        if not _is_set(values.get(name)):
            values[name] = value
        elif _is_set(value):
            raise InvalidInputError(f"two fields are named `{name}`: rename one")
    return values


def _options(values: Mapping[str, Any], fields: Fields, record: Record) -> dict[str, Any]:
    """Returns a row's options, with those in its `parameters` object. Without a template, its prompt is among them."""
    wanted = fields.options if fields.in_template else fields.options.union(fields.prompt)
    options = {name: value for name, value in _with_values(values).items() if name in wanted}
    if record.from_table:
        for name in options.keys() & STOP_NAMES:
            options[name] = stop_from_text(options[name])
    if "parameters" in options and "parameters" in fields.options:
        options |= _nested_fields("parameters", options.pop("parameters"))
    return options


def _openai_request(values: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Returns the prompt and options of a line of an OpenAI batch file."""
    ending = "/embeddings" if settings.embed else "/completions"
    if not str(url := values.get("url") or ending).endswith(ending):
        expected = "/v1/embeddings" if settings.embed else "/v1/chat/completions or /v1/completions (without --embed)"
        raise InvalidInputError(f"`url` must be {expected}, not {quoted(url)}")
    body = _nested_fields("body", values["body"])
    if settings.embed and "input" in body:
        body["prompt"] = body.pop("input")
    if settings.adapters and "model" in body:
        body["adapter"] = body["model"]
    return {name: value for name, value in body.items() if name not in _IGNORED_OPENAI_FIELDS}


def _nested_fields(name: str, value: Any) -> dict[str, Any]:
    """Returns the fields that are not None, in the object that is the value of the field `name`."""
    nested = from_json(value)
    if not isinstance(nested, Mapping):
        raise InvalidInputError(f"`{name}` must be an object, not {quoted(nested)}")
    return {key: value for key, value in nested.items() if value is not None}


def _filled(values: Mapping[str, Any], original: Mapping[Any, Any], settings: Settings) -> FilledText:
    """Returns the job's template with the row's values. One of them may be empty, but none may be missing."""
    if not settings.fields.has_prompt(values):
        found = (name for name, value in original.items() if value is not None)
        raise InvalidInputError(settings.fields.no_prompt_message(found))
    assert settings.parsed_template
    return settings.parsed_template.fill(values)


def _take_prompt(options: dict[str, Any], original: Mapping[Any, Any], fields: Fields) -> str | Conversation:
    """Removes the prompt from among the options, and returns it."""
    present = [name for name in fields.prompt if name in options]
    if not present:
        raise InvalidInputError(fields.no_prompt_message(_with_values(original)))
    if len(present) > 1:
        raise InvalidInputError("there is both a `prompt` and `messages`: choose one with --column")
    (name,) = present
    value = options.pop(name)
    if name == "messages":
        value = from_json(value)
    elif isinstance(value, str):
        return value
    if not (is_list_of_objects(value) and value):
        expected = "a list of messages" if name == "messages" else "text, or a list of messages"
        raise InvalidInputError(f"`{name}` must be {expected}, not {quoted(value)}")
    return read_conversation(value)
