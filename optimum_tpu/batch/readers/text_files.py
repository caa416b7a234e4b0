"""Reads a text file that has a prompt on each line."""

from collections.abc import Iterator
from typing import TextIO

from optimum_tpu.batch.readers.decoding import decoding_problem
from optimum_tpu.batch.readers.records import Record


def read_text(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield Record(f"{name}, line {number}", line.rstrip("\r\n"), decoding_problem(line))
