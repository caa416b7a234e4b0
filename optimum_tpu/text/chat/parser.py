"""Sorts a chat reply into reasoning, content and tool calls as it arrives, with transformers' response parser."""

import json
import secrets
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from optimum_tpu.text.chat.conversation import Tool, ToolCall
from optimum_tpu.text.chat.deltas import CallArguments, CallEnd, CallStart, Delta, TextDelta, TextKind
from optimum_tpu.text.chat.formats import REASONING_FIELDS
from optimum_tpu.text.schemas import Json

_PARSE_ERRORS = (ValueError, KeyError, RecursionError)
# Mistral's chat templates take back no id but nine letters and digits.
_CALL_ID_LENGTH = 9
_CALL_ID_CHARACTERS = string.ascii_letters + string.digits


class ReplyParser:
    """Parses one reply. A call is given only when it is whole and valid: anything less is the text that it was."""

    def __init__(self, template: Json, prefix: str, tools: Sequence[Tool], several_calls: bool = True) -> None:
        self.call_count = 0
        self._template = load_response_template(template)
        self._parser: Any = None  # without one, all text is content
        with suppress(*_PARSE_ERRORS):
            self._parser = ResponseParser(self._template, prefix=prefix, tools=[tool.for_template() for tool in tools])
        self._tool_names = [tool.name for tool in tools]
        self._several_calls = several_calls
        self._text = ""
        self._position = 0  # how much of the text the parser's events have covered
        self._call_start: int | None = None  # of the call that is open
        self._held_space: dict[TextKind, str] = {}  # for each kind that has begun, white space that may be its end

    def push(self, text: str) -> Iterator[Delta]:
        """Yields what the reply's next text adds."""
        self._text += text
        if self._parser is None:
            yield from self._text_delta("content", text)
            return
        try:
            events = self._parser.feed(text)
        except _PARSE_ERRORS:
            yield from self._fall_back_to_content()
        else:
            yield from self._deltas(events)

    def finish(self, cut_short: bool) -> Iterator[Delta]:
        """Yields what is left at the end of the reply, which is `cut_short` if it ran out of tokens."""
        if self._parser is None:
            return
        try:
            _, events = self._parser.finalize()
        except _PARSE_ERRORS:
            yield from self._fall_back_to_content()
            return
        # The parser closes whatever is open, which in some forms would make a call of half of one.
        if cut_short and any(event["field"] == "tool_calls" for event in events):
            yield from self._fall_back_to_content()
        else:
            yield from self._deltas(events)

    def _deltas(self, events: list[Json]) -> Iterator[Delta]:
        for event in events:
            start = self._advance(event)
            if event["field"] != "tool_calls":
                if event["type"] == "region_chunk":
                    kind: TextKind = "reasoning" if event["field"] in REASONING_FIELDS else "content"
                    yield from self._text_delta(kind, event["text"])
            elif event["type"] == "region_open":
                self._call_start = start
            elif event["type"] == "region_close":
                try:
                    calls = self._valid_calls(event["value"])
                except (TypeError, AttributeError, *_PARSE_ERRORS):
                    yield from self._fall_back_to_content()
                    return
                self._call_start = None
                yield from self._counted(calls)

    def _advance(self, event: Json) -> int:
        """Moves past the text that an event stands for, and returns where it starts. Events leave out delimiters."""
        field = self._template.fields[event["field"]]
        start = self._position
        if event["type"] == "region_chunk":
            found = self._text.find(event["text"], start)
            if found >= 0:  # else part of it is the prompt's
                start = found
                self._position = found + len(event["text"])
        elif event["type"] == "region_open":
            if field.open_re and (match := field.open_re.search(self._text, start)):
                start = match.start()
                self._position = match.end()
        elif field.close_re and (match := field.close_re.match(self._text, start)):
            self._position = match.end()
        return start

    def _valid_calls(self, value: Any) -> list[ToolCall]:
        """Returns the calls in what the parser made of a region. Raises if it is anything but valid calls."""
        calls = []
        for call in value if isinstance(value, list) else [value]:
            function = call["function"]
            arguments = function.get("arguments", function.get("parameters", {}))
            if function["name"] not in self._tool_names or not isinstance(arguments, dict):
                raise ValueError("not a call of an offered function")
            json.dumps(arguments, allow_nan=False)  # Python reads NaN, which no client could
            calls.append(ToolCall(_new_call_id(), function["name"], arguments))
        return calls

    def _counted(self, calls: list[ToolCall]) -> Iterator[Delta]:
        """Yields the calls that the reply may still make."""
        for call in calls:
            if self._several_calls or not self.call_count:
                self.call_count += 1
                arguments = json.dumps(call.arguments, ensure_ascii=False)
                yield CallStart(str(call.id), call.name)
                yield CallArguments(arguments)
                yield CallEnd(str(call.id), call.name, arguments)

    def _fall_back_to_content(self) -> Iterator[TextDelta]:
        """Stops parsing, and yields as content the text that has not been given yet."""
        self._parser = None
        start = self._position if self._call_start is None else self._call_start
        yield from self._text_delta("content", self._text[start:])

    def _text_delta(self, kind: TextKind, text: str) -> Iterator[TextDelta]:
        """Yields the text without white space at either end of its kind, as the parser does with a whole reply."""
        has_begun = kind in self._held_space
        text = self._held_space[kind] + text if has_begun else text.lstrip()
        if not text:
            return
        stripped = text.rstrip()
        self._held_space[kind] = text[len(stripped) :]
        if stripped:
            yield TextDelta(kind, stripped)


def _new_call_id() -> str:
    return "".join(secrets.choice(_CALL_ID_CHARACTERS) for _ in range(_CALL_ID_LENGTH))
