"""Sorts a reply's deltas into blocks of thinking, of text and of one call each, which both protocols send in turn."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from optimum_tpu.text.chat.deltas import CallArguments, CallBroken, CallEnd, CallStart, Delta, TextDelta, TextKind
from optimum_tpu.text.stream import Piece


@dataclass
class Block:
    index: int
    kind: TextKind | Literal["call"]
    call_id: str = ""
    name: str = ""  # of the function
    texts: list[str] = field(default_factory=list)  # for a call, its arguments
    is_whole: bool = False  # it has ended, and was neither cut short nor malformed

    @property
    def text(self) -> str:
        return "".join(self.texts)


@dataclass(frozen=True)
class Opened:
    block: Block


@dataclass(frozen=True)
class Grown:
    block: Block
    text: str


@dataclass(frozen=True)
class Closed:
    block: Block


Change = Opened | Grown | Closed


class BlockReader:
    """Reads the pieces of one reply. One block at most is open at a time."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._open: Block | None = None

    @property
    def blocks(self) -> list[Block]:
        """The blocks of the whole reply, where a call that broke off is no call."""
        return [block for block in self._blocks if block.is_whole or block.kind != "call"]

    def read(self, piece: Piece) -> list[Change]:
        """Returns what the reply's next piece changes."""
        changes = [change for delta in piece.deltas for change in self._apply(delta)]
        if piece.finish_reason:
            changes += self._close(is_whole=piece.finish_reason != "length")
        return changes

    def _apply(self, delta: Delta) -> Iterator[Change]:
        match delta:
            case TextDelta(kind, text):
                if self._open is None or self._open.kind != kind:
                    yield from self._begin(Block(len(self._blocks), kind))
                yield self._grow(text)
            case CallStart(call_id, name):
                yield from self._begin(Block(len(self._blocks), "call", call_id, name))
            case CallArguments(text):
                yield self._grow(text)
            case CallEnd():
                yield from self._close(is_whole=True)
            case CallBroken():
                yield from self._close(is_whole=False)

    def _begin(self, block: Block) -> Iterator[Change]:
        yield from self._close(is_whole=True)
        self._blocks.append(block)
        self._open = block
        yield Opened(block)

    def _grow(self, text: str) -> Grown:
        assert self._open
        self._open.texts.append(text)
        return Grown(self._open, text)

    def _close(self, is_whole: bool) -> Iterator[Closed]:
        if self._open:
            self._open.is_whole = is_whole
            yield Closed(self._open)
            self._open = None
