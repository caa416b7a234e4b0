"""Gathers a step's drafts, without those that could never be accepted."""

from collections import abc
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.planning import by_drafter


class Draft(NamedTuple):
    tokens: list[int]
    # Under a constraint: for the draw before each token, and for the one after the last.
    masks: abc.Sequence[np.ndarray | None] = ()


def gather(counts: abc.Mapping[Sequence, int], vocab_size: int) -> dict[Sequence, Draft]:
    """Returns the drafts of those sequences that have any."""
    drafts = {}
    for drafter, sequences in by_drafter(counts).items():
        for sequence, tokens in zip(sequences, drafter.propose({x: counts[x] for x in sequences})):
            if (draft := _possible_part(sequence, tokens, vocab_size)).tokens:
                drafts[sequence] = draft
            else:  # as good as a rejection, or the engine would wait for this drafter at every step
                sequence.acceptance.count(sequence.length, drafted=1, accepted=0)
    return drafts


def _possible_part(sequence: Sequence, proposed: list[int], vocab_size: int) -> Draft:
    """Stops before an EOS token, too: it can be drawn without being run, and nothing follows it."""
    tokens = list(takewhile(lambda token: token < vocab_size and token not in sequence.final_tokens, proposed))
    constraint = sequence.request.constraint
    if constraint is None:
        return Draft(tokens)
    masks = []
    with suppress(Exception):  # a plain step meets the same error, if the text ever gets there
        masks.append(constraint.allowed())
        ahead = constraint.copy()  # type: ignore[attr-defined]
        for token in takewhile(lambda token: _allows(masks[-1], token), tokens):
            ahead.advance(token)
            masks.append(ahead.allowed())
    return Draft(tokens[: max(0, len(masks) - 1)], masks)


def _allows(mask: np.ndarray | None, token: int) -> bool:
    word, bit = divmod(token, 32)
    return mask is None or (word < len(mask) and bool(mask[word] >> bit & 1))
