"""Reads a text file that has a prompt on each line."""

from collections.abc import Iterator
from typing import TextIO

from optimum_tpu.batch.readers.decoding import decoding_problem
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.errors import InvalidInputError

# What UTF-16 leaves in a line if it is read as UTF-8, and its line feed if it is read in the other byte order.
_MISREAD = ("\0", "\u0a00")


def read_text(file: TextIO, name: str, is_encoding_named: bool) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if number == 1 and not is_encoding_named and any(sign in line for sign in _MISREAD):
            raise InvalidInputError(f"{name} may be UTF-16 with no mark: name its encoding, as in --encoding utf-16-le")
        if line.strip():
            yield Record(f"{name}, line {number}", line.rstrip("\r\n"), decoding_problem(line))
