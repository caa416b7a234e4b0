"""A request while the engine works on it."""

import time
from array import array
from collections import abc
from hashlib import blake2b

import numpy as np

from optimum_tpu.engine.request import NO_TOKEN, Listener, Request, Token


class Sequence:
    def __init__(
        self, request: Request, prompt: array, submission: abc.Hashable, index: int, listener: Listener
    ) -> None:
        self.request = request
        self.submission = submission  # the same for all that were submitted together
        self.index = index
        self.listener = listener
        self.tokens = prompt[:]  # and those generated, once they are read
        self.length = len(self.tokens)  # with those that are drawn on the devices, but not yet read
        self.max_length = self.length + request.max_new_tokens
        self.final_tokens = frozenset((*request.eos_token_ids, NO_TOKEN))
        self.computed = 0  # tokens that are in the layers' state, or on their way there
        self.batch_index = 0  # below max_batch_size, and its own while it runs
        self.ended = False
        self.submitted = time.monotonic()
        self.queued_seconds: float | None = None
        self.cached_tokens = 0  # when it was first admitted
        self._page_keys: list[bytes] = []

        # The prompt's positions that the caller still wants scored, and the scores that have not been reported yet.
        end = len(prompt)
        self.unscored = range(end - 1) if request.prompt_logprobs else range(end - request.logits, end)
        self.prompt_logprobs = [Token(self.tokens[0])] if request.prompt_logprobs else []
        self.logits: list[np.ndarray] = []

    @property
    def reusable(self) -> int:
        """The number of tokens that may come from the prefix cache, which holds no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def take_scores(self) -> tuple[tuple[Token, ...] | None, abc.Sequence[np.ndarray]]:
        """Returns the prompt's logprobs and the logits that are yet to be reported, once the prompt is all scored."""
        if self.unscored or not (self.prompt_logprobs or self.logits):
            return None, ()
        logprobs = tuple(self.prompt_logprobs) or None
        logits = self.logits
        self.prompt_logprobs = []
        self.logits = []
        return logprobs, logits

    def prefix_key(self, length: int, page_size: int) -> bytes:
        """Returns the name under which the prefix cache keeps what follows from the first `length` tokens.

        It hashes the last page's tokens with the key of the pages before.
        """
        keys = self._page_keys
        full_pages, rest = divmod(length, page_size)
        for start in range(len(keys) * page_size, full_pages * page_size, page_size):
            keys.append(_hash(keys[-1] if keys else b"", self.tokens[start : start + page_size]))
        key = keys[full_pages - 1] if full_pages else b""
        return _hash(key, self.tokens[length - rest : length]) if rest else key


def _hash(parent: bytes, tokens: array) -> bytes:
    return blake2b(parent + tokens.tobytes(), digest_size=16).digest()
