"""What a piece of a chat reply adds to it.

A call is a `CallStart`, its `CallArguments`, and then a `CallEnd` or a `CallBroken`, with nothing else among them.
"""

from dataclasses import dataclass
from typing import Literal

TextKind = Literal["content", "reasoning"]


@dataclass(slots=True)  # not frozen, like a `Piece`
class TextDelta:
    """More of a reply's content or of its reasoning."""

    kind: TextKind
    text: str


@dataclass(frozen=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """More of the open call's arguments, as JSON. They parse only once the call is known to be whole."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    """The open call is whole and valid."""

    id: str
    name: str
    arguments: str  # all of its `CallArguments`


@dataclass(frozen=True)
class CallBroken:
    """The open call was cut short or is malformed, so it is no call. Its text follows as content."""


Delta = TextDelta | CallStart | CallArguments | CallEnd | CallBroken
