"""Turns a file's bytes into text."""

import io
import json
import re
from typing import TextIO

_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def decoded(file: io.BufferedReader, encoding: str | None) -> TextIO:
    """Returns the file's text, with its line ends as they are. `encoding` is that of a file with no byte-order mark.

    A byte that cannot be decoded spoils only its row: see `decoding_problem`.
    """
    unicode_form = json.detect_encoding(file.peek())  # it knows no other encodings, and so never guesses one
    if encoding is None or unicode_form in _MARKED_ENCODINGS:
        encoding = unicode_form
    return io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")


def decoding_problem(text: str) -> str | None:
    """Returns the complaint about a text that holds a byte which could not be decoded, if it does."""
    escaped = None if text.isascii() else _ESCAPED_BYTE.search(text)
    if escaped is None:
        return None
    byte = escaped[0].encode(errors="surrogateescape")
    return (
        f"the byte 0x{byte.hex()} cannot be decoded: save the file as UTF-8, "
        "or name its encoding, as in --encoding cp1252"
    )
