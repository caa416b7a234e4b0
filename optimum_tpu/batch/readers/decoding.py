"""Opens a text file in the encoding that it was saved in."""

import codecs
import re
from pathlib import Path
from typing import TextIO

_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_HEAD_BYTES = 4096


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Opens a file with its line ends as they are. A byte-order mark wins over `encoding`.

    A byte that cannot be decoded spoils only its row: see `decoding_problem`.
    """
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    encoding = _marked_encoding(head) or encoding or _unmarked_encoding(head)
    return path.open(encoding=encoding, errors="surrogateescape", newline="")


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


def _marked_encoding(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def _unmarked_encoding(head: bytes) -> str:
    """Returns UTF-8, or UTF-16 if many of every second byte are zero, as they are in its Latin text."""
    even_zeros = head[::2].count(0)
    odd_zeros = head[1::2].count(0)
    if abs(even_zeros - odd_zeros) <= len(head) // 8:
        return "utf-8"
    return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
