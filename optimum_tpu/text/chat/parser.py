"""Sorts a chat reply into reasoning, content and tool calls as it arrives, with transformers' response parser."""

import json
import secrets
import string
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from optimum_tpu.server.exchange import Json
from optimum_tpu.text.chat.formats import REASONING_FIELDS

_UNPARSABLE = (ValueError, KeyError, RecursionError)


class Reader:
    """Yields OpenAI's deltas. A call is given only when it is whole and valid: anything less is the text it was."""

    def __init__(self, template: Json, prefix: str, tools: list[Json], several_calls: bool = True) -> None:
        self._template = load_response_template(template)
        self._parser: Any = None  # without one, all text is content
        with suppress(*_UNPARSABLE):
            self._parser = ResponseParser(self._template, prefix=prefix, tools=tools)
        self._names = [tool["function"]["name"] for tool in tools]
        self._several_calls = several_calls
        self._text = ""
        self._read = 0  # how much of the text the parser's events have covered
        self._call_start: int | None = None
        self._space: dict[str, str] = {}  # for each field that has begun, white space that may turn out to end it
        self.calls = 0

    def push(self, text: str) -> Iterator[Json]:
        self._text += text
        yield from self._say("content", text) if self._parser is None else self._follow(self._events(text))

    def finish(self, cut_short: bool) -> Iterator[Json]:
        if self._parser is not None:
            events = self._events(None)
            # The parser closes whatever is open, which in some forms would make a call of half of one.
            unfinished = cut_short and any(event["field"] == "tool_calls" for event in events or ())
            yield from self._follow(None if unfinished else events)

    def _events(self, text: str | None) -> list[Json] | None:
        """None for `text` is the end of the reply. None for the events means that it cannot be parsed."""
        try:
            return self._parser.finalize()[1] if text is None else self._parser.feed(text)
        except _UNPARSABLE:
            return None

    def _follow(self, events: list[Json] | None) -> Iterator[Json]:
        if events is None:
            yield from self._give_up()
        for event in events or ():
            field, kind, start = event["field"], event["type"], self._pass(event)
            if field != "tool_calls":
                if kind == "region_chunk":
                    yield from self._say("reasoning_content" if field in REASONING_FIELDS else "content", event["text"])
            elif kind == "region_open":
                self._call_start = start
            elif kind == "region_close":
                if (functions := self._functions(event["value"])) is None:
                    yield from self._give_up()
                    return
                self._call_start = None
                yield from self._call(functions)

    def _pass(self, event: Json) -> int:
        """Moves past the text that an event stands for, and returns where it starts. Events leave out delimiters."""
        field, start = self._template.fields[event["field"]], self._read
        if event["type"] == "region_chunk":
            if (found := self._text.find(event["text"], start)) >= 0:  # else part of it is the prompt's
                start, self._read = found, found + len(event["text"])
        elif event["type"] == "region_open":
            if field.open_re and (match := field.open_re.search(self._text, start)):
                start, self._read = match.span()
        elif field.close_re and (match := field.close_re.match(self._text, start)):
            self._read = match.end()
        return start

    def _functions(self, value: Any) -> list[Json] | None:
        try:
            functions = [call["function"] for call in (value if isinstance(value, list) else [value])]
            pairs = [(f["name"], f.get("arguments", f.get("parameters", {}))) for f in functions]
            if all(name in self._names and isinstance(arguments, dict) for name, arguments in pairs):
                return [
                    {"name": name, "arguments": json.dumps(x, ensure_ascii=False, allow_nan=False)} for name, x in pairs
                ]
        except (TypeError, KeyError, ValueError):
            pass
        return None

    def _call(self, functions: list[Json]) -> Iterator[Json]:
        for function in functions:
            if self._several_calls or not self.calls:
                # Mistral's chat templates take back no id but nine letters and digits.
                id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
                self.calls += 1
                yield {"tool_calls": [{"index": self.calls - 1, "id": id, "type": "function", "function": function}]}

    def _give_up(self) -> Iterator[Json]:
        self._parser = None
        yield from self._say("content", self._text[self._read if self._call_start is None else self._call_start :])

    def _say(self, field: str, text: str) -> Iterator[Json]:
        """Strips each field, as the parser does with a whole reply."""
        text = self._space[field] + text if field in self._space else text.lstrip()
        if text:
            said = text.rstrip()
            self._space[field] = text[len(said) :]
            if said:
                yield {field: said}
