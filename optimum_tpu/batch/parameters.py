"""Reads generation parameters, under transformers' or OpenAI's names, from values that may be a table's text."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from optimum_tpu.engine.request import Sampling
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.parameters import with_parameters


def from_json(value: Any) -> Any:
    """A table can hold a list or an object only as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _number(value: Any) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            return float(re.sub(r",(?=\d\d?\s*$)", ".", value))  # a decimal comma; 1,000 might be a thousand
    elif isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            return float(value)
    raise ValueError("a number")


def _whole(value: Any) -> int:
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        with suppress(ValueError):
            return int(value)
    with suppress(ValueError):
        if _number(value).is_integer() and not re.search(r"\.\d{3}\s*$", str(value)):  # 1.000 might be a thousand
            return int(_number(value))
    raise ValueError("a whole number in plain digits")


def _count(value: Any) -> int:
    if (count := _whole(value)) < 1:
        raise ValueError("1 or more")
    return count


def _flag(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def _stop(value: Any) -> list[str]:
    for stops in (from_json(value), [value]):
        if isinstance(stops, list | tuple) and all(isinstance(stop, str) for stop in stops):
            return list(stops)
    raise ValueError("a string or a list of strings")


def _bias(value: Any) -> dict[int, float]:
    try:
        return {_whole(token): _number(bias) for token, bias in dict(from_json(value)).items() if bias is not None}
    except (TypeError, ValueError):
        raise ValueError("an object from token ids to numbers") from None


_READERS: dict[str, Callable[[Any], Any]] = {
    "max_new_tokens": _count,
    "min_new_tokens": _whole,
    "stop": _stop,
    "do_sample": _flag,
    "seed": _whole,
    "top_k": _whole,
    "logit_bias": _bias,
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), _number),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), _number),
}
_ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "stop_strings": "stop"}
# These would change the answer and are not applied. Each is accepted with the value that switches it off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo", "no_repeat_ngram_size"), False),
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    "grammar": None,
}
NAMES = frozenset({*_READERS, *_ALIASES, *_OFF})
_SWITCHES = frozenset({"temperature", "do_sample"})


def read_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values under their first names. None, or an empty cell, leaves a parameter unset."""
    parameters: dict[str, Any] = {}
    for spelling, value in given.items():
        name = _ALIASES.get(spelling, spelling)
        if value is None or (isinstance(value, str) and not (value if name == "stop" else value.strip())):
            continue
        if name in _OFF and from_json(value) == _OFF[name]:
            continue
        if name not in _READERS:
            raise InvalidInputError(f"`{spelling}` is not supported in a batch job: remove or rename it")
        try:
            read = _READERS[name](value)
        except ValueError as expected:
            raise InvalidInputError(f"`{spelling}` must be {expected}, not {value!r:.80}") from None
        if name in parameters and parameters[name] != read:
            raise InvalidInputError(f"`{spelling}` contradicts another spelling of `{name}`: keep one")
        parameters[name] = read
    if parameters:
        with_parameters(parameters, Sampling(seed=0))
    return parameters


def merge(job: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """The row's own win. Two parameters say whether to sample, so a row that has either overrules both."""
    overruled = _SWITCHES if _SWITCHES & row.keys() else ()
    return {name: value for name, value in job.items() if name not in overruled} | dict(row)
