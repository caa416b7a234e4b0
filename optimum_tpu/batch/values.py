"""Converts a cell's value between Python, JSON and text."""

import base64
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time
from typing import Any

_MAX_QUOTED_CHARACTERS = 80


def from_json(value: Any) -> Any:
    """Returns what a string of JSON spells, and any other value as it is. A table can hold an object only so."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def for_json(value: Any) -> Any:
    """Returns the nearest value that JSON can spell: a time in ISO 8601, bytes in base64, and null for NaN."""
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Mapping():
            return {str(key): for_json(item) for key, item in value.items()}
        case list() | tuple():
            return [for_json(item) for item in value]
        case date() | time():
            return value.isoformat()
        case bytes():
            return base64.b64encode(value).decode()
    return for_json(value.tolist()) if hasattr(value, "tolist") else str(value)  # NumPy's have that method


def as_text(value: Any) -> str:
    """Returns a string as it is, and any other value in JSON."""
    plain = for_json(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def without_nulls(value: Any) -> Any:
    """Returns a value without the keys whose value is None, at any depth."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def is_blank(value: Any) -> bool:
    """Whether a value is None, white space, or the NaN that pandas has for an empty cell."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def quoted(value: Any) -> str:
    """Returns the beginning of a value's `repr`, for a message."""
    try:
        return repr(value)[:_MAX_QUOTED_CHARACTERS]
    except ValueError:  # Python writes no integer of thousands of digits
        return "a value too long to show"
