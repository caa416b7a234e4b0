"""Gathers a step's drafts, without those that could never be accepted."""

from collections import abc
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.planning import Plan, by_drafter


class Draft(NamedTuple):
    """A guess at the tokens that follow a sequence. Each step of a launch verifies those from where it has got to."""

    tokens: list[int]
    per_step: int
    # Under a constraint: for the draw before each token, and for the one after the last.
    masks: abc.Sequence[np.ndarray | None] = ()

    @property
    def steps(self) -> int:
        """For how many steps the tokens suffice, if all are accepted. A step also draws the one after its drafts."""
        return (len(self.tokens) + 1) // (self.per_step + 1)

    def from_offset(self, offset: int) -> list[int]:
        """Returns a step's drafts, once the sequence has gained this many tokens."""
        return self.tokens[offset : offset + self.per_step]


def gather(plan: Plan, vocab_size: int) -> dict[Sequence, Draft]:
    """Returns the drafts of those sequences that have any."""
    drafts = {}
    for drafter, sequences in by_drafter(plan.per_step).items():
        proposals = drafter.propose({sequence: plan.tokens_wanted(sequence) for sequence in sequences})
        for sequence, proposed in zip(sequences, proposals):
            tokens, masks = _possible_part(sequence, proposed, vocab_size)
            if tokens:
                drafts[sequence] = Draft(tokens, min(len(tokens), plan.per_step[sequence]), masks)
            else:  # as good as a rejection, or the engine would wait for this drafter at every step
                sequence.acceptance.count(sequence.length, drafted=1, accepted=0)
    return drafts


def _possible_part(sequence: Sequence, proposed: list[int], vocab_size: int) -> tuple[list[int], list]:
    """Returns the first drafts, and their masks. It stops before EOS, too, which can be drawn without being run."""
    tokens = list(takewhile(lambda token: token < vocab_size and token not in sequence.final_tokens, proposed))
    constraint = sequence.request.constraint
    if constraint is None:
        return tokens, []
    masks = []
    with suppress(Exception):  # a plain step meets the same error, if the text ever gets there
        masks.append(constraint.allowed())
        ahead = constraint.copy()  # type: ignore[attr-defined]
        for token in takewhile(lambda token: _allows(masks[-1], token), tokens):
            ahead.advance(token)
            masks.append(ahead.allowed())
    return tokens[: max(0, len(masks) - 1)], masks


def _allows(mask: np.ndarray | None, token: int) -> bool:
    word, bit = divmod(token, 32)
    return mask is None or (word < len(mask) and bool(mask[word] >> bit & 1))
