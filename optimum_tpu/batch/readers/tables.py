"""Reads CSV and TSV as spreadsheets save them. The header tells the separator: a guess from the prompts would err."""

import csv
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, TextIO

from optimum_tpu.batch.readers.decoding import bad_bytes
from optimum_tpu.batch.readers.records import Record, canonical, no_prompt, prompt_names
from optimum_tpu.batch.rows import is_used
from optimum_tpu.errors import InvalidInputError

logger = logging.getLogger(__name__)
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # decoding never yields it
_HEAD_LINES = 50
_LARGEST_FIELD = 2**25  # the csv module's own limit is less than a long prompt
_QUOTING = 'put the whole field in quotes and write each " in it twice'


@dataclass(frozen=True)
class Header:
    line: int  # its last
    cells: list[str]
    separator: str

    @property
    def width(self) -> int:
        """Without the unnamed columns at its end."""
        return max(i for i, cell in enumerate(self.cells, 1) if cell.strip())


def find_headers(lines: Iterable[str], column: str | None, separators: str = _SEPARATORS) -> list[Header]:
    """Each row that names the prompt's column: the earliest first, and then the one with the most cells."""
    head, names, headers = list(islice(lines, _HEAD_LINES)), prompt_names(column), []
    for separator in separators:
        reader = csv.reader(head, delimiter=separator)
        with suppress(csv.Error):
            for cells in reader:
                if any(canonical(cell[:200].strip(' "')) in names for cell in cells):
                    headers.append(Header(reader.line_num, cells, separator))
    return sorted(headers, key=lambda header: (header.line, -len(header.cells)))


def read_table(file: TextIO, name: str, column: str | None, quoted: bool = True) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_FIELD))
    header = _header(file, name, column, _SEPARATORS if quoted else "\t")
    names = _names(header, name, column)
    file.seek(0)
    dialect: dict[str, Any] = {
        "delimiter": header.separator if len(names) > 1 else _NO_SEPARATOR,
        "skipinitialspace": len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]),
        "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    }
    reader = csv.reader(islice(file, header.line, None), strict=True, **dialect)  # or stray quotes would be dropped
    advice = _QUOTING + (", or pass --format unquoted-tsv" if header.separator == "\t" else "")
    while True:
        before = reader.line_num
        place = f"{name}, line {header.line + before + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > before + 1:  # it has swallowed later lines, which may have been rows
                raise InvalidInputError(f"{place}: a quote opens here and is not closed properly: {advice}") from None
            yield Record(place, problem=f"a field begins with a quote but does not end with it: {advice}")
            continue
        repeats_header = header.width > 1 and [cell.lstrip("\ufeff") for cell in cells] == header.cells
        if any(cell.strip() for cell in cells) and not repeats_header:
            yield Record(place, dict(zip(names, cells)), _misfit(cells, header) or bad_bytes("".join(cells)))


def _header(file: TextIO, name: str, column: str | None, separators: str) -> Header:
    head = list(islice(file, _HEAD_LINES))
    if not (headers := find_headers(head, column, separators)):
        first = next((line.strip() for line in head if line.strip()), None)
        if first is None:
            raise InvalidInputError(f"{name} has no rows")
        cells = first.split(max(separators, key=first.count))
        cause = bad_bytes(first) or f"{no_prompt(column, cells)}, and --format text reads a prompt from each line"
        raise InvalidInputError(f"{name}: no header was found in the first {_HEAD_LINES} lines: {cause}")
    header = headers[0]
    if header.width == 1 and (wider := next((x for x in headers if x.width > 1), None)):
        raise InvalidInputError(
            f"{name}: line {header.line} and line {wider.line} could each be the header: "
            "delete the first if it is a title, or put the second in quotes if it is a prompt"
        )
    if any(line.strip() for line in head[: header.line - 1]):
        _note_title(name, header.line)
    return header


@cache  # a file is read twice
def _note_title(name: str, line: int) -> None:
    logger.warning(f"{name}: line {line} is the header, so the lines above it are skipped.")


def _names(header: Header, name: str, column: str | None) -> list[str]:
    names = [cell.strip(' "') for cell in header.cells]
    used = [canonical(cell) for cell in names if is_used(cell, column)]
    if twice := next((cell for cell in used if used.count(cell) > 1), None):
        raise InvalidInputError(f"{name}, line {header.line}: two columns are named `{twice}`: rename one")
    return names


def _misfit(cells: list[str], header: Header) -> str | None:
    """An unquoted separator or line break would otherwise cut a prompt short without a word."""
    width = header.width
    if width <= len(cells) <= len(header.cells) and not any(cell.strip() for cell in cells[width:]):
        return None
    return (
        f"the header names {width} fields and this row has {len(cells)}: "
        f"a field that holds {header.separator!r} or a line break needs quotes around it"
    )
