"""The grammar of a call's arguments. Outside JSON, each key is described by itself."""

import re

from optimum_tpu.text.chat.bare_values import BareString
from optimum_tpu.text.chat.formats import Arguments, JsonArguments, LiteralArguments, TaggedArguments
from optimum_tpu.text.lark import Lark
from optimum_tpu.text.schemas import Json, resolved, standalone, types_of

_FLAT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema", "$id"}
_TAGGED_KEY = r'[^<>"\s]([^<>"\n]{0,126}[^<>"\s])?'
_BARE_KEY = r"""[^<>"'\s:=,(){}]{1,128}"""


def can_express(notation: Arguments, root: Json) -> bool:
    """Tells whether a grammar can hold arguments in this notation to the schema."""
    if isinstance(notation, JsonArguments):
        return True
    schema = resolved(root, root)
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (schema.keys() <= _FLAT_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)):
        return False
    has_plain_keys = all(re.fullmatch(_key_pattern(notation), key) for key in properties)
    return has_plain_keys and all(isinstance(key, str) and key in properties for key in required)


def arguments_rule(lark: Lark, notation: Arguments, root: Json) -> str:
    """Returns the rule of the declared arguments in their order, and then of any others that the schema allows."""
    if isinstance(notation, JsonArguments):
        return lark.part(root)
    schema = resolved(root, root)
    properties = schema.get("properties", {})
    separator = lark.literal(notation.separator) if isinstance(notation, LiteralArguments) else ""

    # Built from the last argument back. What is left needs a separator first only once an argument has been written.
    rest_as_first = rest_after_one = '""'
    if (others := schema.get("additionalProperties", True)) is not False:
        other = _argument(lark, notation, lark.word_except(_key_pattern(notation), properties), others, root)
        rest_after_one = lark.rule(f"({separator} {other})*")
        rest_as_first = lark.rule(f"({other} {rest_after_one})?")
    for key, value in reversed(properties.items()):
        argument = _argument(lark, notation, lark.literal(key), value, root)
        if key in schema.get("required", ()):
            rest_as_first = lark.rule(f"{argument} {rest_after_one}")
            rest_after_one = lark.rule(f"{separator} {argument} {rest_after_one}")
        else:
            rest_as_first = lark.rule(f"{argument} {rest_after_one} | {rest_as_first}")
            rest_after_one = lark.rule(f"({separator} {argument})? {rest_after_one}")
    if isinstance(notation, LiteralArguments):
        return f"{lark.literal(notation.opening)} {rest_as_first} {lark.literal(notation.closing)}"
    return rest_as_first


def _key_pattern(notation: LiteralArguments | TaggedArguments) -> str:
    return _TAGGED_KEY if isinstance(notation, TaggedArguments) else _BARE_KEY


def _argument(lark: Lark, notation: LiteralArguments | TaggedArguments, key: str, schema: object, root: Json) -> str:
    """Returns the rule of one key and its value: a string in the notation's way if it can be, and else JSON."""
    if isinstance(notation, TaggedArguments):
        key = f"{lark.literal(notation.before_key)} {key}"
        before_string, after_string = notation.before_string, notation.after_value
        before_json, after_json = notation.before_other, notation.after_value
        marks = [notation.before_key]
    else:
        before_string, after_string = notation.assignment + notation.quote, notation.quote
        before_json, after_json = notation.assignment, ""
        marks = []

    bare = None
    json_schema: Json | None = standalone(schema, root)
    if isinstance(notation, TaggedArguments) or notation.raw_quote:
        if bare := BareString.of(schema, root):
            json_schema = {"type": "null"} if bare.nullable else None
        elif not types_of(schema, root) and not resolved(schema, root):  # any value will do
            bare = BareString()

    branches = []
    if bare:
        branches.append(f"{lark.literal(before_string)} {_bare_string(lark, bare, after_string, marks)}")
    if json_schema is not None:
        branches.append(f"{lark.literal(before_json)} {lark.part(json_schema)} {lark.literal(after_json)}")
    return lark.rule(f"{key} ({' | '.join(branches)})")


def _bare_string(lark: Lark, bare: BareString, closing: str, other_marks: list[str]) -> str:
    """Returns the rule of a string that holds no mark, and of the one that closes it."""
    if bare.choices:
        return f"{lark.one_of(bare.choices)} {lark.literal(closing)}"
    return lark.string_until(closing, other_marks, bare.pattern, bare.min_length, bare.max_length)
