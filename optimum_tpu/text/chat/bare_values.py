"""Values that a format writes without JSON's quotes, so that only the schema tells `7` from `"7"`.

The grammar and the parser must agree on these. Under a grammar, a string that could not be held to its schema when bare
keeps its quotes.
"""

import json
from contextlib import suppress
from dataclasses import dataclass

from optimum_tpu.text.chat.literals import as_json
from optimum_tpu.text.schemas import Json, resolved, types_of

_NULL = {"type": "null"}
_BARE_KEYWORDS = {"type", "enum", "const", "pattern", "minLength", "maxLength", "nullable"}
_TYPES_BY_FIRST_CHARACTER = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


@dataclass(frozen=True)
class BareString:
    """A string, or perhaps null, whose limits can be enforced on its bare text."""

    nullable: bool = False
    choices: list[str] | None = None
    pattern: str = ""
    min_length: int = 0
    max_length: int | None = None

    @classmethod
    def of(cls, schema: object, root: Json) -> "BareString | None":
        """Returns None if the schema is of any other kind. It must have been through `schemas.bare_bones`."""
        schema = resolved(schema, root)
        types = types_of(schema, root)
        for keyword in ("anyOf", "oneOf", "allOf"):
            if schema.keys() == {keyword} and isinstance(schema[keyword], list):
                branches = [branch for branch in schema[keyword] if branch != _NULL]
                schema = resolved(branches[0], root) if len(branches) == 1 else schema
        if types - {"null"} != {"string"} or not schema.keys() <= _BARE_KEYWORDS:
            return None
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        choices = [value for value in values if isinstance(value, str)] if isinstance(values, list) else None
        pattern = schema.get("pattern", "")
        lengths = (schema.get("minLength", 0), schema.get("maxLength"))
        has_plain_limits = isinstance(pattern, str) and "|" not in pattern and choices != []
        if not (has_plain_limits and type(lengths[0]) is int and type(lengths[1]) in (int, type(None))):
            return None
        return cls("null" in types, choices, pattern, *lengths)


def value_as_json(text: str, schema: object, root: Json) -> str:
    """Returns JSON for a bare value: the literal that it spells, if the schema has that type, and else a string."""
    bare = BareString.of(schema, root)
    literal = None if bare and text in (bare.choices or ()) else literal_as_json(text)
    if literal:
        kind = _TYPES_BY_FIRST_CHARACTER.get(literal[0], "number")
        allowed = types_of(schema, root) or {"object", "array"}
        if "integer" in allowed and ("string" not in allowed or literal.lstrip("-").isdigit()):
            allowed.add("number")
        if kind in allowed and not (bare and kind == "string"):
            return literal
    return json.dumps(text, ensure_ascii=False)


def literal_as_json(text: str) -> str | None:
    """Returns the JSON for a text that is one literal, or None."""
    with suppress(ValueError, RecursionError):  # a hundred times as fast, where the text is JSON already
        json.dumps(json.loads(text), allow_nan=False)
        return text.strip()
    return as_json(text)
