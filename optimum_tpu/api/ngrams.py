"""transformers' `no_repeat_ngram_size` as a `Constraint`, whose work for a token does not grow with the text."""

from collections import defaultdict

import numpy as np

from optimum_tpu.arithmetic import ceil_div


class NoRepeatedNGrams:
    """Bans each token that would repeat a run of `size` tokens. As in transformers, the prompt's padding counts too."""

    def __init__(self, size: int, prompt: list[int], vocab_size: int) -> None:
        self._size = size
        self._words = ceil_div(vocab_size, 32)
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)  # of each run of `size - 1` tokens
        self._tail: tuple[int, ...] = ()
        for token in prompt:
            self.advance(token)

    def allowed(self) -> np.ndarray | None:
        if not (banned := self._followers.get(self._tail)):
            return None
        is_allowed = np.ones(self._words * 32, bool)
        is_allowed[[token for token in banned if 0 <= token < len(is_allowed)]] = False
        return np.packbits(is_allowed, bitorder="little").view(np.int32)

    def advance(self, token: int) -> None:
        if len(self._tail) < self._size - 1:
            self._tail = (*self._tail, token)
        else:
            self._followers[self._tail].add(token)
            self._tail = (*self._tail, token)[1:]
