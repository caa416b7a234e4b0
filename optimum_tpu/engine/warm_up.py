"""Requests that between them run every program at every size, so that what does not fit fails before any user's."""

from collections.abc import Iterator

import numpy as np

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request, Sampling

_EVERY_STAGE = Sampling(temperature=1.0, top_k=50, top_p=0.9, typical_p=0.9, repetition_penalty=1.1, seed=0)


class _AnyToken:
    def __init__(self, vocab_size: int) -> None:
        self._mask = np.full(ceil_div(vocab_size, 32), -1, np.int32)

    def allowed(self) -> np.ndarray:
        return self._mask

    def advance(self, token: int) -> None:
        pass


def batches(limits: Limits) -> Iterator[list[Request]]:
    """Yields a batch for each bucket of tokens or of rows, which fills that bucket as far as the limits allow."""
    random = np.random.default_rng(0)  # equal prompts would be served from the prefix cache
    new_tokens = min(2, limits.max_total_tokens - 1)  # the second step starts while the first holds its memory
    longest = limits.max_total_tokens - new_tokens
    constraint = _AnyToken(limits.vocab_size)
    for size in sorted({*limits.token_buckets, *limits.row_buckets}, reverse=True):
        tokens = random.integers(limits.vocab_size, size=min(size, limits.max_step_tokens))
        prompts = np.array_split(tokens, min(len(tokens), limits.max_batch_size, limits.pages))
        yield [
            Request(prompt[:longest].tolist(), new_tokens, _EVERY_STAGE, logprobs=0, logits=1, constraint=constraint)
            for prompt in prompts
        ]
