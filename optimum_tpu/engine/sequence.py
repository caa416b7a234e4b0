"""A request while the engine works on it."""

import time
from array import array
from collections import abc
from hashlib import blake2b

import numpy as np

from optimum_tpu.engine.hidden import HiddenCollector, States
from optimum_tpu.engine.request import NO_TOKEN, Listener, Request, Token
from optimum_tpu.engine.speculation.acceptance import Acceptance
from optimum_tpu.engine.speculation.drafter import Speculation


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
        self.adapter_slot = 0  # counted from 1, and set when the scheduler takes it
        self.ended = False
        self.submitted = time.monotonic()
        self.queued_seconds: float | None = None
        self.cached_tokens = 0  # when it was first admitted
        self.speculation: Speculation | None = None  # set when the scheduler takes it
        self.acceptance = Acceptance()
        self._page_keys: list[bytes] = []

        # The prompt's positions that the caller still wants scored, and the scores that have not been reported yet.
        end = len(prompt)
        self.unscored = range(end - 1) if request.prompt_logprobs else range(end - request.logits, end)
        self.prompt_logprobs = [Token(self.tokens[0])] if request.prompt_logprobs else []
        self.logits: list[np.ndarray] = []
        self.hidden = HiddenCollector(request.hidden_states) if request.hidden_states else None

    @property
    def reusable(self) -> int:
        """The number of tokens that may come from the prefix cache, which holds no logits or hidden states."""
        reusable = self.unscored.start if self.unscored else len(self.tokens) - 1
        return min(reusable, self.hidden.missing.start) if self.hidden and self.hidden.missing else reusable

    def take_scores(self) -> tuple[tuple[Token, ...] | None, abc.Sequence[np.ndarray]]:
        """Returns the prompt's logprobs and the logits that are yet to be reported, once the prompt is all scored."""
        if self.unscored or not (self.prompt_logprobs or self.logits):
            return None, ()
        logprobs = tuple(self.prompt_logprobs) or None
        logits = self.logits
        self.prompt_logprobs = []
        self.logits = []
        return logprobs, logits

    def take_hidden_states(self) -> States | None:
        """Returns the prompt's hidden states, once, when all that are wanted are there."""
        if self.hidden is None or self.hidden.missing:
            return None
        states = self.hidden.result()
        self.hidden = None
        return states

    def prefix_key(self, length: int, page_size: int) -> bytes:
        """Returns the name under which the prefix cache keeps what follows from the first `length` tokens.

        It hashes the last page's tokens with the key of the pages before. The first page's starts from the adapter.
        """
        keys = self._page_keys
        salt = b"adapter %8d" % self.adapter_slot
        full_pages, rest = divmod(length, page_size)
        for start in range(len(keys) * page_size, full_pages * page_size, page_size):
            keys.append(self._hash(keys[-1] if keys else salt, start, start + page_size))
        key = keys[full_pages - 1] if full_pages else salt
        return self._hash(key, length - rest, length) if rest else key

    def _hash(self, parent: bytes, start: int, stop: int) -> bytes:
        digest = blake2b(parent + self.tokens[start:stop].tobytes(), digest_size=16)
        if embeddings := self.request.embeddings:
            for position in filter(embeddings.__contains__, range(start, stop)):
                digest.update(b"embedding %8d" % position + embeddings[position].tobytes())
        return digest.digest()
