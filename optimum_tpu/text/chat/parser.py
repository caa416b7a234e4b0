"""Sorts a chat reply into reasoning, content and tool calls as it arrives."""

import secrets
import string
from collections.abc import Iterator, Sequence
from functools import partial

from optimum_tpu.text.chat import marks
from optimum_tpu.text.chat.arguments import read_arguments
from optimum_tpu.text.chat.conversation import CALL_ID_LENGTH, Tool
from optimum_tpu.text.chat.deltas import CallArguments, CallBroken, CallEnd, CallStart, Delta, TextDelta
from optimum_tpu.text.chat.formats import CallFormat
from optimum_tpu.text.chat.marks import SPACE
from optimum_tpu.text.chat.patterns import ReplyPatterns
from optimum_tpu.text.chat.scanner import MalformedCall, Match, Reading, Scanner

_CALL_ID_CHARACTERS = string.ascii_letters + string.digits
# After a mark: blank lines, or the one space that sets it apart. The indentation of a first line is the content's own.
_GAP = rf"{SPACE}\n| (?!\s)"
_MAX_REHEARSALS = 4  # calls at each end of unclosed thinking from which the rest is read again
_reasoning = partial(TextDelta, "reasoning")


class ReplyParser:
    """Parses one reply. White space beside a mark belongs to the mark, and all other is kept."""

    def __init__(self, patterns: ReplyPatterns, tools: Sequence[Tool], several_calls: bool = True) -> None:
        self.patterns = patterns
        self._tools = {tool.name: tool for tool in tools}
        self._several_calls = several_calls
        self._has_called = False
        self._has_content = False
        self._content_was_interrupted = False
        self._scanner = Scanner()
        self._reading = self._read_reply()

    def push(self, text: str) -> list[Delta]:
        """Returns what the reply's next text adds."""
        self._scanner.unread += text
        return self._read_on()

    def finish(self, cut_short: bool) -> list[Delta]:
        """Returns what is left at the end of the reply, which is `cut_short` if it ran out of tokens."""
        self._scanner.end(cut_short)
        return self._read_on()

    def _read_on(self) -> list[Delta]:
        deltas: list[Delta] = []
        while delta := next(self._reading, None):
            if isinstance(delta, CallArguments) and deltas and isinstance(deltas[-1], CallArguments):
                deltas[-1] = CallArguments(deltas[-1].text + delta.text)
            elif delta != CallArguments(""):
                deltas.append(delta)
        return deltas

    def _read_reply(self) -> Reading[None]:
        scanner = self._scanner
        patterns = self.patterns
        if patterns.thinking_begun or (yield from scanner.take(patterns.thinking_opening)):
            yield from self._read_thinking()
        if mark := (yield from scanner.take(patterns.first_call)):
            yield from self._read_calls(mark)
        while mark := (yield from scanner.until(patterns.in_content, self._content)):
            if mark["call"] is not None:
                yield from self._read_calls(mark)
            elif mark["next_message"] is not None:
                self._content_was_interrupted = self._has_content
                if (yield from scanner.take(patterns.thinking_opening)):
                    yield from self._read_thinking()

    def _content(self, text: str) -> TextDelta:
        """Begins a new line where the content goes on after a call, or in another message."""
        if self._content_was_interrupted and not text.startswith("\n"):
            text = "\n" + text
        self._has_content = True
        self._content_was_interrupted = False
        return TextDelta("content", text)

    def _read_thinking(self) -> Reading[None]:
        """Reads up to the closing mark. A call is held back, since it is one only if that mark never comes."""
        scanner = self._scanner
        patterns = self.patterns
        yield from scanner.take(SPACE)
        mark = yield from scanner.until(patterns.in_thinking, _reasoning)
        if mark and mark["call"] is not None:
            held = [mark[0]]
            is_closed = yield from scanner.until(patterns.thinking_closing, held.append)
            text = "".join(held)
            if is_closed or scanner.cut_short:
                yield _reasoning(text)
            else:
                yield from self._ending_in_calls(text)
        yield from scanner.take(_GAP)

    def _ending_in_calls(self, text: str) -> Iterator[Delta]:
        """Yields the end of thinking that was never closed: as calls from where it is nothing else."""
        starts = self.patterns.call_starts(text)
        for start in dict.fromkeys(starts[:_MAX_REHEARSALS] + starts[-_MAX_REHEARSALS:]):
            parser = ReplyParser(self.patterns.without_thinking(), list(self._tools.values()), self._several_calls)
            parser._scanner.unread = text[start:]
            deltas = parser.finish(cut_short=False)
            if not any(isinstance(delta, TextDelta) for delta in deltas):
                if start:
                    yield _reasoning(text[:start])
                yield from deltas
                return
        yield _reasoning(text)

    def _read_calls(self, mark: Match) -> Reading[None]:
        """Reads a run of calls. Anything less than a whole call of an offered function is the text that it was."""
        scanner = self._scanner
        calls = self.patterns.format_of(mark)
        while mark:
            scanner.record = written = [mark[0]]
            try:
                yield from self._read_call(mark["name"], calls) if calls else self._read_declared(mark[0])
            except MalformedCall:
                yield self._content("".join(written))
                return
            finally:
                scanner.record = None
            self._content_was_interrupted = self._has_content
            mark = (yield from scanner.take(self.patterns.next_call(calls))) if calls else None
        yield from scanner.take(marks.pattern_at_the_end(calls.after if calls else ""))
        yield from scanner.take(_GAP)

    def _read_call(self, name: str, calls: CallFormat) -> Reading[None]:
        if name not in self._tools:
            raise MalformedCall
        reading = read_arguments(self._scanner, calls, self._tools[name].parameters)
        if self._has_called and not self._several_calls:
            yield from _only_waiting(reading)
            return
        start = CallStart(_new_call_id(), name)
        parts = ["{"]
        yield start
        yield CallArguments("{")
        try:
            for delta in reading:
                if isinstance(delta, CallArguments):
                    parts.append(delta.text)
                yield delta
        except MalformedCall:
            yield CallBroken()
            raise
        yield CallArguments("}")  # only now, so that no client can take a part of a call for the whole
        yield CallEnd(start.id, name, "".join(parts) + "}")
        self._has_called = True

    def _read_declared(self, opening: str) -> Reading[None]:
        assert self.patterns.declared
        for name, arguments in (yield from self.patterns.declared.read(self._scanner, opening, self._tools.values())):
            if self._several_calls or not self._has_called:
                start = CallStart(_new_call_id(), name)
                yield from (start, CallArguments(arguments), CallEnd(start.id, name, arguments))
                self._has_called = True


def _only_waiting(reading: Reading[None]) -> Reading[None]:
    """Reads on, and drops what is read."""
    yield from (delta for delta in reading if delta is None)


def _new_call_id() -> str:
    return "".join(secrets.choice(_CALL_ID_CHARACTERS) for _ in range(CALL_ID_LENGTH))
