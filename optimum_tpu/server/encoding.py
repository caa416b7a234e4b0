"""Writes JSON for replies and events."""

import io
import json
from typing import Any

# All ASCII, because some clients take U+2028 and its like for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
encode = _ENCODER.encode
BLANK = "\0"  # marks the place of a value in a `template`


def encode_gradually(content: Any) -> str:
    """Returns what `encode` does. It is slower, but lets other threads run: `encode` holds the interpreter lock."""
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(content))
    return text.getvalue()


def template(event: Any) -> str:
    """Returns an event's JSON as a format for `%`, which takes an encoded value for each `BLANK`.

    A stream's events differ in little but their text, and to encode a whole one takes ten times as long.
    """
    return encode(event).replace("%", "%%").replace(encode(BLANK), "%s")
