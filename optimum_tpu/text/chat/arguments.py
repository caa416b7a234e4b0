"""Reads a call from its arguments to its end, and writes the arguments as the inside of a JSON object."""

import json

import regex

from optimum_tpu.text.chat import marks
from optimum_tpu.text.chat.deltas import CallArguments
from optimum_tpu.text.chat.formats import CallFormat, LiteralArguments, TaggedArguments
from optimum_tpu.text.chat.literals import LiteralReader, as_json, string_part
from optimum_tpu.text.chat.marks import SPACE
from optimum_tpu.text.chat.scanner import MalformedCall, Reading, Scanner
from optimum_tpu.text.schemas import Json, resolved, types_of

_KEY = r'(?P<key>[^<>"\n]{1,128}?)'
_MADE_UP_ID = rf'(?:{SPACE},{SPACE}"id":{SPACE}"[^"]{{0,64}}")?'
_TYPES_BY_FIRST_CHARACTER = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def read_arguments(scanner: Scanner, calls: CallFormat, schema: Json) -> Reading[None]:
    """Raises `MalformedCall` unless the call is whole."""
    notation = calls.arguments
    if isinstance(notation, TaggedArguments):
        yield from _read_tagged(scanner, notation, calls.closing, schema)
        return
    is_literal = isinstance(notation, LiteralArguments)
    bracket = notation.opening if isinstance(notation, LiteralArguments) else "{"
    raw_quote = notation.quote if isinstance(notation, LiteralArguments) and len(notation.quote) > 1 else None
    yield from scanner.expect(rf"\s*{regex.escape(bracket)}")
    yield from LiteralReader(scanner, raw_quote).members(bracket)
    yield from scanner.expect(("" if is_literal else _MADE_UP_ID) + marks.pattern_at_the_end(calls.closing))


def _read_tagged(scanner: Scanner, notation: TaggedArguments, closing: str, schema: Json) -> Reading[None]:
    """A value may hold the mark that ends one. It ends only where another argument, or the call's end, follows."""
    before_key = marks.pattern(notation.before_key)
    first_of_closing = marks.pattern("".join(marks.atoms(closing.strip())[:1]))
    call_end = rf"(?={SPACE}{first_of_closing}){marks.pattern_at_the_end(closing)}"
    openings = f"(?P<string>{_exactly(notation.before_string)})|{_exactly(notation.before_other)}"
    argument = f"{SPACE}{before_key}{_KEY}(?:{openings})"
    # An argument that begins inside a value shows that the value was never closed.
    value_end = (
        f"(?P<end>{_exactly(notation.after_value)}(?={SPACE}{before_key}|{call_end}))|{argument.removeprefix(SPACE)}"
    )
    says_types = notation.before_string != notation.before_other
    properties = resolved(schema, schema).get("properties")

    separator = ""
    while start := (yield from scanner.take(argument)):
        key = start["key"].strip()
        yield CallArguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        types = types_of(properties.get(key), schema) if isinstance(properties, dict) else set()
        if start["string"] is not None if says_types else types == {"string"}:
            yield CallArguments('"')
            end = yield from scanner.until(value_end, string_part)
            yield CallArguments('"')
        else:
            parts: list[str] = []
            end = yield from scanner.until(value_end, parts.append)
            yield CallArguments(_typed("".join(parts), None if says_types else types))
        if not end or end["end"] is None:
            raise MalformedCall
        separator = ", "
    yield from scanner.expect(call_end)


def _exactly(mark: str) -> str:
    """Returns a pattern for a mark beside a value. Only the mark's own line break is left out of the value."""
    before = r"\n?" if mark.startswith("\n") else ""
    after = r"\n?" if mark.endswith("\n") else ""
    return before + marks.pattern(mark) + after


def _typed(text: str, types: set[str] | None) -> str:
    """Returns JSON for a bare value: the literal that it spells, if that is of one of `types`, and else a string.

    None allows any literal. Where the schema names no type, only an object or an array is taken for one.
    """
    if literal := as_json(text):
        kind = _TYPES_BY_FIRST_CHARACTER.get(literal[0], "number")
        if types is None:
            return literal
        allowed = (types | {"number"} if "integer" in types else types) or {"object", "array"}
        if kind in allowed - {"string"}:
            return literal
    return json.dumps(text, ensure_ascii=False)
