"""Parses a client's JSON without keeping the interpreter from the streams for long."""

import json
from typing import Any

from optimum_tpu.errors import InvalidInputError

# For each 2 MB of `--payload-limit`. Token ids are the only values that real requests have so many of.
MAX_VALUES = 500_000
MAX_STRINGS_LISTS_AND_OBJECTS = 100_000
_BYTES_FOR_THE_LIMITS = 2_000_000


def parse_json(text: str, payload_limit: int = _BYTES_FOR_THE_LIMITS) -> Any:
    """Returns the value of a JSON text, unless it has too many parts. Raises a ValueError if it is not JSON.

    Python's parser holds the interpreter lock until it is done, except while it calls a function written in Python.
    """
    _check_parts(text, scale=max(1.0, payload_limit / _BYTES_FOR_THE_LIMITS))
    try:
        return json.loads(text, parse_int=_integer, parse_float=_real, object_hook=_unchanged)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _check_parts(text: str, scale: float) -> None:
    """Counts the parts of a JSON text by its punctuation, which takes a small share of the time to parse it."""
    most_values = int(scale * MAX_VALUES)
    most_objects = int(scale * MAX_STRINGS_LISTS_AND_OBJECTS)
    if len(text) <= most_objects:
        return
    if "\\" in text:
        text = text.replace("\\\\", "").replace('\\"', "")  # each quote that is left opens or closes a string
    strings = text.count('"') // 2
    punctuation = "".join(text.split('"')[::2]) if strings <= most_objects else ""
    if punctuation.count(",") >= most_values:
        raise InvalidInputError(f"the JSON can have at most {most_values} values (--payload-limit)")
    if strings + punctuation.count("[") + punctuation.count("{") > most_objects:
        raise InvalidInputError(
            f"the JSON can have at most {most_objects} strings, lists and objects (--payload-limit)"
        )


# These three change no value. Each call of one gives other threads a chance at the interpreter lock.


def _integer(digits: str) -> int:
    return int(digits)


def _real(digits: str) -> float:
    return float(digits)


def _unchanged(fields: dict[str, Any]) -> dict[str, Any]:
    return fields
