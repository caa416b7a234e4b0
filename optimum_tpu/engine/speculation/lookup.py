"""Drafts from the text so far: what followed its last few tokens when they came before."""

from array import array
from collections import abc
from itertools import cycle, islice

from optimum_tpu.engine.sequence import Sequence

_MATCH_SIZES = (2, 4, 8)  # in tokens. The longest that is found counts.


class Lookup:
    """It keeps no index: a search of the tokens' bytes takes microseconds, and an index of a prompt milliseconds."""

    def can_draft(self, sequence: Sequence) -> bool:
        return _end_of_match(sequence.tokens, _MATCH_SIZES[0]) is not None

    def seconds(self, sequences: abc.Collection[Sequence], depth: int) -> float:
        return 0.0

    def propose(self, counts: abc.Mapping[Sequence, int]) -> list[list[int]]:
        return [continuation(sequence.tokens, count) for sequence, count in counts.items()]


def continuation(tokens: array, count: int) -> list[int]:
    """Returns what followed the best match, if there is one. If that reaches the end, the text is taken to repeat."""
    ends = (_end_of_match(tokens, size) for size in reversed(_MATCH_SIZES))
    end = next((end for end in ends if end is not None), len(tokens))
    return list(islice(cycle(tokens[end : end + count]), count))


def _end_of_match(tokens: array, size: int) -> int | None:
    """Returns where the latest earlier run of the last `size` tokens ends."""
    text = tokens.tobytes()
    width = tokens.itemsize
    tail = text[-size * width :]
    stop = len(text) - width
    while (start := text.rfind(tail, 0, stop)) >= 0:
        if start % width == 0:
            return start // width + size
        stop = start + len(tail) - 1  # those bytes straddle tokens
    return None
