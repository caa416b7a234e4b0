"""Drafts from a small model, which has an engine of its own."""

import logging
import math
from collections import abc

from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.request import Request
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS
from optimum_tpu.errors import OptimumTPUError, first_line

logger = logging.getLogger(__name__)


class DraftModel:
    """Each proposal is a new request for the whole text. The prefix cache has all of it but the last page.

    So no state has to be taken back after a rejection, whatever the small model's layers.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._limits = engine.limits
        self._has_warned = False

    def can_draft(self, sequence: Sequence) -> bool:
        return sequence.length + MAX_DRAFTS <= self._limits.max_total_tokens

    def seconds(self, sequences: abc.Collection[Sequence], depth: int) -> float:
        """Sequences that do not fit together would each be computed from their start, at every step."""
        tokens = sum(sequence.length for sequence in sequences)
        held = tokens + len(sequences) * (MAX_DRAFTS + self._limits.page_size)
        if len(sequences) > self._limits.max_batch_size or held > self._limits.cache_tokens:
            return math.inf
        last_pages = sum((sequence.length - 1) % self._limits.page_size for sequence in sequences) if depth == 1 else 0
        return self._limits.pace.seconds(len(sequences) + last_pages, tokens)

    def propose(self, counts: abc.Mapping[Sequence, int]) -> list[list[int]]:
        try:
            return self._engine.complete([_request(sequence, count) for sequence, count in counts.items()])
        except OptimumTPUError as error:
            if not self._has_warned:
                logger.warning(f"The draft model failed, so generation goes on without its drafts: {first_line(error)}")
            self._has_warned = True
            return [[] for _ in counts]


def _request(sequence: Sequence, count: int) -> Request:
    """It draws with the same noise as the sequence will, so that equal scores give equal tokens."""
    request = sequence.request
    generated = len(sequence.tokens) - len(request.prompt)
    return Request(sequence.tokens[:], count, request.sampling, drawn_before=request.drawn_before + generated)
