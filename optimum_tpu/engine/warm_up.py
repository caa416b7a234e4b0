"""Requests that between them run every program at every size, so that what does not fit fails before any user's."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from optimum_tpu.engine.hidden import HiddenStates
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request, Sampling

_FOR_EACH_SAMPLER = (
    Sampling(temperature=1.0, seed=0),
    Sampling(temperature=1.0, top_k=1, seed=0),
    Sampling(temperature=1.0, top_p=0.9, seed=0),
    Sampling(temperature=1.0, typical_p=0.9, seed=0),
)


def _prompts(limits: Limits, random: np.random.Generator, new_tokens: int, tokens: int) -> list[list[int]]:
    """Returns prompts of this many tokens in all. They are random, or the prefix cache would serve them."""
    ids = random.integers(limits.vocab_size, size=min(tokens, limits.max_step_tokens))
    parts = np.array_split(ids, min(len(ids), limits.max_batch_size, limits.cache_tokens // limits.page_size))
    return [part[: limits.max_total_tokens - new_tokens].tolist() for part in parts]


def batches_for_hidden_states(limits: Limits) -> Iterator[list[Request]]:
    random = np.random.default_rng(1)
    for tokens in reversed(limits.token_buckets):
        prompts = _prompts(limits, random, 0, tokens)
        yield [Request(prompt, 0, hidden_states=HiddenStates(range(len(prompt)), pooling="mean")) for prompt in prompts]


def batches(limits: Limits) -> Iterator[list[Request]]:
    """Yields batches that fill each bucket of tokens or of rows as far as the limits allow."""
    new_tokens = min(2, limits.max_total_tokens - 1)  # the second step starts while the first holds its memory
    prompts = partial(_prompts, limits, np.random.default_rng(0), new_tokens)

    for tokens in reversed(limits.token_buckets):
        yield [Request(prompt, new_tokens, logprobs=0) for prompt in prompts(tokens)]
    for rows in reversed(limits.row_buckets):
        yield [Request(prompt, 0, logits=1) for prompt in prompts(rows)]
        for sampling in _FOR_EACH_SAMPLER:
            yield [Request(prompt, new_tokens, sampling, logprobs=0) for prompt in prompts(rows)]
    yield [Request([0], new_tokens, Sampling(logit_bias={0: 1.0}))]  # which loads a history and a bias
    if limits.max_total_tokens > 1:  # two beams that fork, and so copy a page
        yield [Request([0], 0, logits=1)]
        yield [Request([0, 0], 0, logits=1)] * 2
