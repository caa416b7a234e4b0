"""Where drafts come from."""

from collections import abc
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from optimum_tpu.engine.sequence import Sequence

MAX_DRAFTS = 15  # of one sequence in one step, however many are allowed


class Drafter(Protocol):
    """The engine's thread calls it. What it proposes decides the speed, and never the reply."""

    def can_draft(self, sequence: "Sequence") -> bool:
        """Tells whether there is a guess at what follows the sequence's `tokens`. It is asked at every step."""

    def seconds(self, sequences: abc.Collection["Sequence"], depth: int) -> float:
        """Returns what it is expected to take to make the draft at this depth, from 1, for each of these."""

    def propose(self, counts: abc.Mapping["Sequence", int]) -> abc.Iterable[list[int]]:
        """Returns each sequence's drafts, up to its count."""


class Speculation(NamedTuple):
    drafter: Drafter
    max_drafts: int
