"""Opens a text file in the encoding that it was saved in."""

import codecs
import re
from pathlib import Path
from typing import TextIO

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Line ends are left as they are. A byte that cannot be decoded spoils only its row: see `bad_bytes`."""
    with path.open("rb") as file:
        head = file.read(4096)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    return path.open(encoding=marked or encoding or _unmarked(head), errors="surrogateescape", newline="")


def _unmarked(head: bytes) -> str:
    """In UTF-16, every second byte of Latin text is zero."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) <= len(head) // 8:
        return "utf-8"
    return "utf-16-be" if even > odd else "utf-16-le"


def bad_bytes(text: str) -> str | None:
    if text.isascii() or not (found := _ESCAPED_BYTE.search(text)):
        return None
    return (
        f"the byte 0x{ord(found[0]) & 0xFF:02x} cannot be decoded: save the file as UTF-8, "
        "or name its encoding, as in --encoding cp1252"
    )
