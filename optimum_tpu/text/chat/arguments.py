"""Reads a call from its arguments to its end, and writes the arguments as the inside of a JSON object."""

import json
from dataclasses import dataclass
from functools import lru_cache

import regex

from optimum_tpu.text.chat import marks
from optimum_tpu.text.chat.bare_values import BareString, literal_as_json, value_as_json
from optimum_tpu.text.chat.deltas import CallArguments
from optimum_tpu.text.chat.formats import CallFormat, JsonArguments, LiteralArguments, TaggedArguments
from optimum_tpu.text.chat.literals import LiteralReader, string_part
from optimum_tpu.text.chat.marks import SPACE
from optimum_tpu.text.chat.scanner import MalformedCall, Reading, Scanner
from optimum_tpu.text.schemas import Json, bare_bones, resolved

_KEY = r'(?P<key>[^<>"\n]{1,128}?)'
_MADE_UP_ID = rf'(?:{SPACE},{SPACE}"id":{SPACE}"[^"]{{0,64}}")?'


def read_arguments(scanner: Scanner, calls: CallFormat, schema: Json) -> Reading[None]:
    """Raises `MalformedCall` unless the call is whole."""
    closing = marks.pattern_at_the_end(calls.closing)
    match calls.arguments:
        case JsonArguments():
            yield from scanner.expect(rf"{SPACE}\{{")
            yield from LiteralReader(scanner).members("{")
            yield from scanner.expect(_MADE_UP_ID + closing)
        case LiteralArguments() as notation:
            yield from scanner.expect(SPACE + regex.escape(notation.opening))
            yield from LiteralReader(scanner, notation.raw_quote).members(notation.opening)
            yield from scanner.expect(closing)
        case TaggedArguments() as notation:
            yield from _read_tagged(scanner, notation, calls.closing, bare_bones(schema))


@dataclass(frozen=True)
class _TaggedPatterns:
    argument: str  # `<parameter=city>`, with the groups `key` and, if it is the mark before a string, `string`
    value_end: str  # `</parameter>` as the group `end`; or a sign that the value was never closed
    call_end: str  # `</function></tool_call>`


@lru_cache
def _tagged_patterns(notation: TaggedArguments, closing: str) -> _TaggedPatterns:
    before_key = marks.pattern(notation.before_key)
    before_value = f"(?P<string>{_beside_a_value(notation.before_string)})|{_beside_a_value(notation.before_other)}"
    argument = f"{before_key}{_KEY}(?:{before_value})"
    first_of_closing = marks.pattern("".join(marks.atoms(closing.strip())[:1]))
    call_end = f"(?={SPACE}{first_of_closing}){marks.pattern_at_the_end(closing)}"

    # A value may hold the mark that ends one. It ends only where another argument, or the call's end, follows.
    after_value = _beside_a_value(notation.after_value)
    end = f"(?P<end>{after_value}(?={SPACE}{before_key}|{call_end}))"
    before_another_tag = f"{after_value}{SPACE}<"
    return _TaggedPatterns(SPACE + argument, f"{end}|{before_another_tag}|{argument}", call_end)


def _beside_a_value(mark: str) -> str:
    """Returns a pattern for the mark. Only its own line break is left out of the value."""
    before = r"\n?" if mark.startswith("\n") else ""
    after = r"\n?" if mark.endswith("\n") else ""
    return before + marks.pattern(mark) + after


def _read_tagged(scanner: Scanner, notation: TaggedArguments, closing: str, root: Json) -> Reading[None]:
    patterns = _tagged_patterns(notation, closing)
    properties = resolved(root, root).get("properties")
    separator = ""
    while start := (yield from scanner.take(patterns.argument)):
        key = start["key"].strip()
        schema = properties.get(key) if isinstance(properties, dict) else None
        if notation.says_types:
            is_string = start["string"] is not None
        else:
            bare = BareString.of(schema, root)
            is_string = bare is not None and not bare.nullable

        yield CallArguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        if is_string:
            yield CallArguments('"')
            end = yield from scanner.until(patterns.value_end, string_part)
            yield CallArguments('"')
        else:
            parts: list[str] = []
            end = yield from scanner.until(patterns.value_end, parts.append)
            text = "".join(parts)
            literal = literal_as_json(text) if notation.says_types else None
            yield CallArguments(literal or value_as_json(text, schema, root))
        if not end or end["end"] is None:
            raise MalformedCall
        separator = ", "
    yield from scanner.expect(patterns.call_end)
