"""Writes JSON for replies and events."""

import json
from typing import Any

# All ASCII, because some clients take U+2028 and its like for the end of a line.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
BLANK = "\0"


def template(event: Any) -> str:
    """Returns an event's JSON as a format for `%`, which takes an encoded value for each `BLANK`.

    A stream's events differ in little but their text, and to encode a whole one takes ten times as long.
    """
    return encode(event).replace("%", "%%").replace(encode(BLANK), "%s")
