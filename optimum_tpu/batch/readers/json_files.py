"""Reads JSON Lines, or a JSON array of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from optimum_tpu.batch.readers.decoding import bad_bytes
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.errors import InvalidInputError

_CHUNK = 2**16
_LARGEST_ROW = 2**25  # in characters; past it, a row that does not parse is taken for broken, not for incomplete
_DECODER = json.JSONDecoder(strict=False)  # a tab typed into a string is a tab
_SPACE = re.compile(r"[\s,]*")


def read_json(file: TextIO, name: str) -> Iterator[Record]:
    head = file.read(_CHUNK).lstrip()
    file.seek(0)
    # A brace alone on its line begins indented objects, as jq writes them.
    return _values(_Stream(file, name)) if re.match(r"\[|\{\s*[\r\n]", head) else _lines(file, name)


def _lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if not (line := line.lstrip("\ufeff").strip()):  # joined files have a byte-order mark at each joint
            continue
        place = f"{name}, line {number}"
        try:
            yield Record(place, _DECODER.decode(line), bad_bytes(line))
        except (ValueError, RecursionError) as error:
            yield Record(place, problem=f"this is not valid JSON ({_cause(error)}): {line[:40]!r}")


def _cause(error: Exception) -> str:
    return getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")


class _Stream:
    """A window on a file of JSON values, which the standard library can only parse whole."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._start, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The first character after any space and commas; none at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._start)
            self.take(len(space[0]) if space else 0)
            if self._start < len(self._text) or not self._extend():
                return self._text[self._start : self._start + 1]

    def take(self, count: int) -> str:
        taken = self._text[self._start : self._start + count]
        self._start += count
        self._line += taken.count("\n")
        return taken

    def value(self) -> tuple[Any, str]:
        """The next value, and its source."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._start)
            except (ValueError, RecursionError) as error:
                fault = getattr(error, "pos", self._start) - self._start
                if len(self._text) - self._start < _LARGEST_ROW and self._extend():
                    continue
                self.take(fault)
                raise InvalidInputError(f"{self.place}: this is not valid JSON ({_cause(error)})") from None
            if end + 2 < len(self._text) or not self._extend():  # a number might go on, as 1 does in 1e+5
                return value, self.take(end - self._start)

    def _extend(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._start)):
            self._text, self._start = self._text[self._start :] + more, 0
        return bool(more)


def _values(stream: _Stream) -> Iterator[Record]:
    closer = "]" if stream.peek() == "[" else ""
    stream.take(len(closer))
    count = 0
    while (first := stream.peek()) != closer:
        if not first:
            raise InvalidInputError(f"{stream.place}: the JSON array is never closed; was the file cut short?")
        count += 1
        place = f"{stream.place} (item {count})"
        value, source = stream.value()
        yield Record(place, value, bad_bytes(source))
    stream.take(len(closer))
    if stream.peek():
        raise InvalidInputError(
            f"{stream.place}: more follows the JSON array; give one array, or an object on each line"
        )
