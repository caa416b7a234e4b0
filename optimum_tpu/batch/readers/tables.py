"""Reads CSV and TSV as spreadsheets save them. The header tells the separator: a guess from the prompts would err."""

import csv
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import TextIO

from optimum_tpu.batch.fields import Fields, canonical
from optimum_tpu.batch.readers.decoding import decoding_problem
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.errors import InvalidInputError

logger = logging.getLogger(__name__)
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # decoding never yields it
_HEAD_LINES = 50
_LONGEST_NAME = 200
_LARGEST_FIELD = 2**25  # the csv module's own limit is less than a long prompt
_QUOTING_ADVICE = 'put the whole field in quotes and write each " in it twice'


@dataclass(frozen=True)
class Header:
    line: int  # its last
    cells: list[str]
    separator: str

    @property
    def names(self) -> list[str]:
        return [cell.strip(' "') for cell in self.cells]

    @property
    def width(self) -> int:
        """The number of columns, without the unnamed ones at the end."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def has_space_after_separators(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    def is_repeated_by(self, cells: list[str]) -> bool:
        """Whether a row is this header again, as where files were joined. With one column it might be a prompt."""
        return self.width > 1 and [cell.lstrip("\ufeff") for cell in cells] == self.cells


def find_headers(lines: Iterable[str], fields: Fields, separators: str = _SEPARATORS) -> list[Header]:
    """Returns each row that names the prompt's column: the earliest first, and then the one with the most cells."""
    head = list(islice(lines, _HEAD_LINES))
    wanted = fields.prompt
    headers = []
    for separator in separators:
        reader = csv.reader(head, delimiter=separator)
        with suppress(csv.Error):
            for cells in reader:
                names = (canonical(cell[:_LONGEST_NAME].strip(' "')) for cell in cells)
                if any(name in wanted for name in names):
                    headers.append(Header(reader.line_num, cells, separator))
    return sorted(headers, key=lambda header: (header.line, -len(header.cells)))


def read_table(file: TextIO, name: str, fields: Fields, quoted: bool = True) -> Iterator[Record]:
    """Yields the rows below the header. Unless the table is `quoted`, it has tabs and a quote is plain text."""
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_FIELD))
    head = list(islice(file, _HEAD_LINES))
    if not _has_text(head) and len(head) < _HEAD_LINES:
        return
    header = _choose_header(head, name, fields, _SEPARATORS if quoted else "\t")
    _check_unique_names(header, name, fields)
    names = header.names
    reader = csv.reader(
        chain(head[header.line :], file),
        delimiter=header.separator if len(names) > 1 else _NO_SEPARATOR,
        skipinitialspace=header.has_space_after_separators,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,  # or stray quotes would be dropped
    )
    advice = _QUOTING_ADVICE + (", or pass --format unquoted-tsv" if header.separator == "\t" else "")
    while True:
        first_line = reader.line_num + 1  # of the next row, counted from the header
        place = f"{name}, line {header.line + first_line}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > first_line:  # it has swallowed later lines, which may have been rows
                raise InvalidInputError(f"{place}: a quote opens here and is not closed properly: {advice}") from None
            yield Record(place, problem=f"a field begins with a quote but does not end with it: {advice}")
            continue
        if _has_text(cells) and not header.is_repeated_by(cells):
            problem = _width_problem(cells, header) or decoding_problem("".join(cells))
            yield Record(place, dict(zip(names, cells)), problem, from_table=True)


def _has_text(texts: Iterable[str]) -> bool:
    return any(text.strip() for text in texts)


def _choose_header(head: list[str], name: str, fields: Fields, separators: str) -> Header:
    """Returns the table's header, or refuses a table in which it is not clear."""
    headers = find_headers(head, fields, separators)
    if not headers:
        raise _no_header_error(head, name, fields, separators)
    header = headers[0]
    wider = next((other for other in headers if other.width > 1), None)
    if header.width == 1 and wider:
        raise InvalidInputError(
            f"{name}: line {header.line} and line {wider.line} could each be the header: "
            "delete the first if it is a title, or put the second in quotes if it is a prompt"
        )
    if _has_text(head[: header.line - 1]):
        _warn_of_title(name, header.line)
    return header


def _no_header_error(head: list[str], name: str, fields: Fields, separators: str) -> InvalidInputError:
    first_line = next((line.strip() for line in head if line.strip()), "")
    likeliest_separator = max(separators, key=first_line.count)
    no_prompt = fields.no_prompt_message(first_line.split(likeliest_separator))
    cause = decoding_problem(first_line) or f"{no_prompt}, and --format text reads a prompt from each line"
    return InvalidInputError(f"{name}: no header was found in the first {_HEAD_LINES} lines: {cause}")


@cache  # a file is read twice
def _warn_of_title(name: str, line: int) -> None:
    logger.warning(f"{name}: line {line} is the header, so the lines above it are skipped.")


def _check_unique_names(header: Header, name: str, fields: Fields) -> None:
    names = [canonical(spelling) for spelling in header.names]
    for field in map(canonical, fields.used(header.names)):
        if names.count(field) > 1:
            raise InvalidInputError(f"{name}, line {header.line}: two columns are named `{field}`: rename one")


def _width_problem(cells: list[str], header: Header) -> str | None:
    """Returns the complaint about a row with too few or too many fields, whose prompt may have been cut short."""
    width = header.width
    if width <= len(cells) <= len(header.cells) and not _has_text(cells[width:]):
        return None
    return (
        f"the header names {width} fields and this row has {len(cells)}: "
        f"a field that holds {header.separator!r} or a line break needs quotes around it"
    )
