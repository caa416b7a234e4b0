"""The calls that a response template declares. transformers parses each once it is whole."""

import json
from collections.abc import Collection
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from optimum_tpu.text.chat.conversation import Tool
from optimum_tpu.text.chat.scanner import MalformedCall, Reading, Scanner
from optimum_tpu.text.schemas import Json

# It takes the keys in any order, where the derived format has only the template's.
TAGGED_JSON_FIELD = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}


class DeclaredCalls:
    def __init__(self, field: Json, eos_texts: Collection[str]) -> None:
        self._template = load_response_template({"start_anchor_pattern": r"\A", "fields": {"tool_calls": field}})
        self._field = self._template.fields["tool_calls"]
        self._eos_texts = eos_texts
        self.opening: str = self._field.open_re.pattern if self._field.open_re else "(?!)"

    def read(self, scanner: Scanner, opening: str, tools: Collection[Tool]) -> Reading[list[tuple[str, str]]]:
        """Reads on from an opening, and returns the name and the JSON of each call. Raises unless all are valid."""
        parts = [opening]
        closing = self._field.close_re
        if end := (yield from scanner.until(closing.pattern if closing else "(?!)", parts.append)):
            parts.append(end[0])
        elif scanner.cut_short:
            raise MalformedCall
        text = "".join(parts)
        if closing and not end:  # the pattern may hold the EOS token, which is no part of the text
            text = next((text + eos for eos in self._eos_texts if closing.search(text + eos)), text)
        try:
            value = parse_response(text, self._template, prefix="", tools=[x.for_template() for x in tools])
            return [_checked(call, tools) for call in _flattened(value["tool_calls"])]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise MalformedCall from None


def _flattened(value: Any) -> list[Any]:
    return [call for item in value for call in _flattened(item)] if isinstance(value, list) else [value]


def _checked(call: Json, tools: Collection[Tool]) -> tuple[str, str]:
    function = call["function"]
    arguments = function.get("arguments", function.get("parameters", {}))
    if not isinstance(arguments, dict) or all(tool.name != function["name"] for tool in tools):
        raise MalformedCall
    return function["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)  # Python reads NaN
