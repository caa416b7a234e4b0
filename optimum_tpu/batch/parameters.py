"""Reads a row's fields as `GenerationParameters`: under transformers' or OpenAI's names, and from a table's text."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from optimum_tpu.batch.values import from_json, is_blank, quoted
from optimum_tpu.engine.request import MAX_TOP_LOGPROBS
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.parameters import NO_PARAMETERS, GenerationParameters

_DECIMAL_COMMA = re.compile(r",(?=\d\d?\s*$)")  # not in 1,000, which might be a thousand
_THREE_DECIMALS = re.compile(r"\.\d{3}\s*$")  # as in 1.000, which might be one too


def stop_from_text(value: Any) -> Any:
    """Returns the list of stop strings that a text spells in JSON, and any other value as it is."""
    parsed = from_json(value)
    return parsed if _is_list_of_strings(parsed) else value


def _is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


# Each of the next functions returns a value of its type, or raises a ValueError that says what was expected.


def _number(value: Any) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            return float(_DECIMAL_COMMA.sub(".", value))
    elif isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            return float(value)
    raise ValueError("a number")


def whole_number(value: Any) -> int:
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        with suppress(ValueError):
            return int(str(value))  # by way of text, which refuses a number too long to be written
    with suppress(ValueError):
        number = _number(value)
        if number.is_integer() and not _THREE_DECIMALS.search(str(value)):
            return int(number)
    raise ValueError("a whole number in plain digits")


def _positive_number(value: Any) -> int:
    number = whole_number(value)
    if number < 1:
        raise ValueError("1 or more")
    return number


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def _stop_strings(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    if _is_list_of_strings(value):
        return tuple(value)
    raise ValueError("a string or a list of strings")


def _logit_bias(value: Any) -> dict[int, float]:
    try:
        biases = dict(from_json(value))
        return {whole_number(token): _number(bias) for token, bias in biases.items() if bias is not None}
    except (TypeError, ValueError):
        raise ValueError("an object from token ids to numbers") from None


def _top_logprobs(value: Any) -> int | None:
    """Returns how many of the likeliest tokens are wanted beside each one, or None for 0."""
    count = whole_number(value)
    if not 0 <= count <= MAX_TOP_LOGPROBS:
        raise ValueError(f"0 to {MAX_TOP_LOGPROBS}")
    return count or None


def _logprobs(value: Any) -> int | None:
    """Returns how many top logprobs are wanted, from a switch as in OpenAI's chats or a count as in its completions."""
    word = str(value).strip().lower()
    if word in ("true", "false"):
        return 0 if word == "true" else None
    try:
        return _top_logprobs(value)
    except ValueError:
        raise ValueError(f"true, false, or 0 to {MAX_TOP_LOGPROBS}") from None


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "max_new_tokens": _positive_number,
    "min_new_tokens": whole_number,
    "stop": _stop_strings,
    "do_sample": boolean,
    "temperature": _number,
    "top_k": whole_number,
    "top_p": _number,
    "min_p": _number,
    "typical_p": _number,
    "repetition_penalty": _number,
    "frequency_penalty": _number,
    "presence_penalty": _number,
    "logit_bias": _logit_bias,
    "seed": whole_number,
    "logprobs": _logprobs,
    "top_logprobs": _top_logprobs,
}
_ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop_strings": "stop",
}
# These would change the answer and are not applied. Each is accepted with the value that switches it off.
_UNSUPPORTED: dict[str, Any] = {
    "best_of": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "echo": False,
    "no_repeat_ngram_size": 0,
    "grammar": None,
}
PARAMETER_NAMES = frozenset({*_CONVERTERS, *_ALIASES, *_UNSUPPORTED})
STOP_NAMES = ("stop", "stop_strings")


def read_parameters(given: Mapping[str, Any]) -> GenerationParameters:
    """Returns the parameters that the fields spell, or refuses one by name."""
    values: dict[str, Any] = {}
    for spelling, given_value in given.items():
        name = _ALIASES.get(spelling, spelling)
        if _is_unset(name, given_value):
            continue
        if name not in _CONVERTERS:
            raise InvalidInputError(f"`{spelling}` is not supported in a batch job: remove or rename it")
        value = converted(spelling, given_value, _CONVERTERS[name])
        if name in values and values[name] != value:
            raise InvalidInputError(f"`{spelling}` contradicts another spelling of `{name}`: keep one")
        values[name] = value
    if top := values.pop("top_logprobs", None):
        values["logprobs"] = top
    return GenerationParameters(**values) if values else NO_PARAMETERS


def converted(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    """Returns a field's value in its type, or refuses it by name."""
    try:
        return convert(value)
    except InvalidInputError:
        raise
    except ValueError as expected:
        raise InvalidInputError(f"`{name}` must be {expected}, not {quoted(value)}") from None


def _is_unset(name: str, value: Any) -> bool:
    """Whether a value asks for nothing: it is None or an empty cell, or it switches off what a job cannot do."""
    if name == "stop":  # white space can be a stop string
        return value is None or (isinstance(value, str) and not value)
    if is_blank(value):
        return True
    return name in _UNSUPPORTED and from_json(value) == _UNSUPPORTED[name]
