"""Reads JSON Lines, or a JSON array of any size."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TextIO

from optimum_tpu.batch.readers.decoding import decoding_problem
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.errors import InvalidInputError

_CHUNK = 2**16  # characters that are read at a time
_LARGEST_ROW = 2**25  # in characters; past it, a row that does not parse is taken for broken, not for incomplete
_DECODER = json.JSONDecoder(strict=False)  # a tab typed into a string is a tab
_SPACE_AND_COMMAS = re.compile(r"[\s,]*")
# An array, or a brace alone on its line, which begins indented objects as jq writes them.
_NOT_JSON_LINES = re.compile(r"\[|\{\s*[\r\n]")
_NUMBER_LOOKAHEAD = len("e+")  # what may follow a number's first digits and not parse yet, as in 1e+5


def read_json(file: TextIO, name: str) -> Iterator[Record]:
    head = file.read(_CHUNK)  # a compressed file cannot be wound back
    if _NOT_JSON_LINES.match(head.lstrip()):
        return _read_values(_JsonStream(head, file, name))
    first_lines = io.StringIO(head + file.readline(), newline="")
    return _read_lines(chain(first_lines, file), name)


def _read_lines(lines: Iterable[str], name: str) -> Iterator[Record]:
    for number, raw_line in enumerate(lines, 1):
        line = raw_line.lstrip("\ufeff").strip()  # joined files have a byte-order mark at each joint
        if not line:
            continue
        place = f"{name}, line {number}"
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            yield Record(place, problem=f"this is not valid JSON ({_cause(error)}): {line[:40]!r}")
        else:
            yield Record(place, value, decoding_problem(line))


def _cause(error: Exception) -> str:
    """Returns the parser's complaint, without the words that lead up to a position."""
    message = getattr(error, "msg", str(error))
    return message.removesuffix(" at").removesuffix(" starting")


class _JsonStream:
    """A window on a file of JSON values, which the standard library can only parse whole."""

    def __init__(self, head: str, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._window = head
        self._position = 0  # in the window
        self._line = 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Skips space and commas, and returns the next character. There is none at the end of the file."""
        while True:
            space = _SPACE_AND_COMMAS.match(self._window, self._position)
            assert space, "it matches the empty string"
            self.take(len(space[0]))
            if self._unread:
                return self._window[self._position]
            if not self._extend():
                return ""

    def take(self, count: int) -> str:
        """Moves past `count` characters, and returns them."""
        taken = self._window[self._position : self._position + count]
        self._position += count
        self._line += taken.count("\n")
        return taken

    def take_value(self) -> tuple[Any, str]:
        """Moves past the next value, and returns it with its source."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
            except (ValueError, RecursionError) as error:
                valid_characters = getattr(error, "pos", self._position) - self._position
                if self._unread < _LARGEST_ROW and self._extend():
                    continue
                self.take(valid_characters)
                raise InvalidInputError(f"{self.place}: this is not valid JSON ({_cause(error)})") from None
            might_go_on = end + _NUMBER_LOOKAHEAD >= len(self._window)
            if not (might_go_on and self._extend()):
                return value, self.take(end - self._position)

    @property
    def _unread(self) -> int:
        return len(self._window) - self._position

    def _extend(self) -> bool:
        """Drops what has been read, and at least doubles the rest. Returns False at the end of the file."""
        more = self._file.read(max(_CHUNK, self._unread))
        if more:
            self._window = self._window[self._position :] + more
            self._position = 0
        return bool(more)


def _read_values(stream: _JsonStream) -> Iterator[Record]:
    """Yields the items of one array, or values that follow one another."""
    is_array = stream.peek() == "["
    if is_array:
        stream.take(1)
    closing = "]" if is_array else ""
    count = 0
    while (character := stream.peek()) != closing:
        if not character:
            raise InvalidInputError(f"{stream.place}: the JSON array is never closed; was the file cut short?")
        count += 1
        place = f"{stream.place} (item {count})"
        value, source = stream.take_value()
        yield Record(place, value, decoding_problem(source))
    stream.take(len(closing))
    if stream.peek():
        raise InvalidInputError(
            f"{stream.place}: more follows the JSON array; give one array, or an object on each line"
        )
