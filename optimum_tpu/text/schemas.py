"""The limits on a request's JSON schemas and patterns, which bound the time to compile or to render them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from optimum_tpu.errors import InvalidInputError

Json = dict[str, Any]
GrammarSource = Mapping[str, Any] | str  # a JSON schema, or a regular expression
MAX_SCHEMA_CHARACTERS = 100_000
MAX_SCHEMA_DEPTH = 64


def check_size(sources: Sequence[GrammarSource]) -> None:
    """Refuses schemas that nest too deeply, or are too long together."""
    containers = _containers(sources)
    for _ in range(MAX_SCHEMA_DEPTH):
        containers = [child for parent in containers for child in _containers(parent)]
    if containers:
        raise InvalidInputError(f"a schema can nest objects and arrays at most {MAX_SCHEMA_DEPTH} deep")
    size = sum(len(json.dumps(source)) for source in sources)
    if size > MAX_SCHEMA_CHARACTERS:
        raise InvalidInputError(f"a request's schemas can have at most {MAX_SCHEMA_CHARACTERS} characters, not {size}")


def _containers(parent: Any) -> list[Any]:
    """Returns the objects and arrays that lie directly in an object or an array."""
    children = parent.values() if isinstance(parent, dict) else parent
    return [child for child in children if isinstance(child, dict | list)]
