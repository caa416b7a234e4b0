"""Reads values in JSON, in Python's notation or with bare keys, and writes them as JSON while they arrive."""

import json
from contextlib import suppress

import regex

from optimum_tpu.text.chat.deltas import CallArguments
from optimum_tpu.text.chat.scanner import MalformedCall, Reading, Scanner
from optimum_tpu.text.schemas import MAX_SCHEMA_DEPTH

_WORDS = {"True": "true", "False": "false", "None": "null"}
# Runs are bounded, because what may still grow is searched again with each token.
_SPACE = r"\s{0,256}"
_NUMBER = r"-?(?:0|[1-9][0-9]{0,400})(?:\.[0-9]{1,400})?(?:[eE][+-]?[0-9]{1,3})?"
_SCALAR = rf"(?:true|false|null|True|False|None|{_NUMBER})(?![\w.])"
_JSON_ESCAPE = r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'
_PYTHON_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|U(?!0000[dD][89a-fA-F])00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"
_CLOSING = {"{": r"\}", "(": r"\)", "[": r"\]"}


def string_part(text: str) -> CallArguments:
    """Returns a part of a string's text, as it stands between JSON's quotes."""
    return CallArguments(json.dumps(text, ensure_ascii=False)[1:-1])


class LiteralReader:
    """Numbers are copied digit for digit. Between two of `raw_quote`, a backslash is a character like any other."""

    def __init__(self, scanner: Scanner, raw_quote: str | None = None) -> None:
        self._scanner = scanner
        self._quotes = "|".join(map(regex.escape, filter(None, [raw_quote, '"', "'"])))
        self._raw_quote = raw_quote

    def members(self, bracket: str, depth: int = 0) -> Reading[None]:
        """Reads the keys and values after an opening bracket, and the closing one. It writes neither bracket."""
        scanner = self._scanner
        separator = ""
        while not (yield from scanner.take(rf"{_SPACE}{_CLOSING[bracket]}")):
            yield CallArguments(separator)
            key = yield from scanner.expect(rf"{_SPACE}(?:(?P<quote>{self._quotes})|(?P<bare>[^\s:=,(){{}}]{{1,128}}))")
            if key["quote"]:
                yield from self._string(key["quote"])
            else:
                yield CallArguments(json.dumps(key["bare"], ensure_ascii=False))
            yield from scanner.expect(f"{_SPACE}[:=]")
            yield CallArguments(": ")
            yield from self.value(depth + 1)
            yield from scanner.expect(rf"{_SPACE}(?:,|(?={_CLOSING[bracket]}))")
            separator = ", "

    def value(self, depth: int = 0) -> Reading[None]:
        if depth > MAX_SCHEMA_DEPTH:
            raise MalformedCall
        start = yield from self._scanner.expect(rf"{_SPACE}(?:(?P<quote>{self._quotes})|(?P<other>[{{\[]|{_SCALAR}))")
        if start["quote"]:
            yield from self._string(start["quote"])
            return
        yield CallArguments(_WORDS.get(start["other"], start["other"]))
        if start["other"] == "{":
            yield from self.members("{", depth)
            yield CallArguments("}")
        elif start["other"] == "[":
            yield from self._items(depth)

    def _items(self, depth: int) -> Reading[None]:
        separator = ""
        while not (yield from self._scanner.take(rf"{_SPACE}\]")):
            yield CallArguments(separator)
            yield from self.value(depth + 1)
            yield from self._scanner.expect(rf"{_SPACE}(?:,|(?=\]))")
            separator = ", "
        yield CallArguments("]")

    def _string(self, quote: str) -> Reading[None]:
        escapes = "" if quote == self._raw_quote else rf"|(?P<json>{_JSON_ESCAPE})|(?P<code>{_PYTHON_ESCAPE})|\\'"
        yield CallArguments('"')
        while match := (yield from self._scanner.until(regex.escape(quote) + escapes, string_part)):
            if match[0] == quote:
                yield CallArguments('"')
                return
            if match["json"]:
                yield CallArguments(match[0])
            else:
                yield string_part(chr(int(match[0][2:], 16)) if match["code"] else "'")
        raise MalformedCall


def as_json(text: str) -> str | None:
    """Returns the JSON for a text that is one literal, or None."""
    scanner = Scanner()
    scanner.unread = text
    scanner.end(cut_short=False)
    with suppress(MalformedCall):
        parts = [delta.text for delta in LiteralReader(scanner).value() if isinstance(delta, CallArguments)]
        return None if scanner.unread.strip() else "".join(parts)
    return None
