"""A `Recurrence` over many tokens, as matrix products.

Within a chunk, tokens read each other as in attention, and only the chunks follow one another through the state. Every
exponent is the log of a decay from an earlier token to a later one, so nothing overflows, however fast a head forgets.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Product = Callable[[Array, Array], Array]
CHUNK_TOKENS = 64
LEAST_LOG_DECAY = -40.0  # it forgets as well as any lower one, which would cost the running sum its digits


def advance(
    state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array | None, precision: lax.Precision
) -> tuple[Array, Array]:
    """Returns state `[..., key_size, value_size]` after the chunks, and their results, shaped like `v`.

    The inputs are `[chunks, ..., tokens, size]`, with a power of two of tokens. The dimensions between broadcast.
    """
    product = partial(jnp.matmul, precision=precision)
    decay = jnp.maximum(log_decay, LEAST_LOG_DECAY).cumsum(-2)  # from the chunk's start to each token
    whole_decay = decay[..., -1:, :]
    k_at_end = (k * jnp.exp(whole_decay - decay)).mT

    # Under the delta rule a token writes what is left of its value after the state, and the earlier tokens' writes,
    # have answered its key. That is a triangular system, whose solution is `v - k_at_start @ state`.
    k_at_start = None
    if beta is not None:
        inverse = inverse_of_one_plus(beta * _earlier_scores(k, k, decay, product), product)
        k_at_start = product(inverse, beta * k * jnp.exp(decay))
        v = product(inverse, beta * v)

    def next_chunk(state: Array, chunk: Any) -> tuple[Array, Any]:
        v, k_at_start, k_at_end, whole_decay = chunk
        written = v if k_at_start is None else v - product(k_at_start, state)
        return state * jnp.exp(whole_decay).mT + product(k_at_end, written), (state, written)

    state, (starts, written) = lax.scan(next_chunk, state, (v, k_at_start, k_at_end, whole_decay), unroll=True)
    from_state = product(q * jnp.exp(decay), starts)
    from_earlier_tokens = product(_earlier_scores(q, k, decay, product), written)
    from_itself = (q * k).sum(-1, keepdims=True) * written
    return state, from_state + from_earlier_tokens + from_itself


def _halves(tokens: int) -> Iterator[tuple[int, Array]]:
    """Cuts the tokens into blocks of 2, then of 4, and so on. Each pair of tokens is in different halves of one block.

    Yields the length of a half, and a mask `[later token, earlier token]` of those pairs.
    """
    later = jnp.arange(tokens)[:, None]
    earlier = jnp.arange(tokens)[None]
    for level in range(tokens.bit_length() - 1):
        first_differ_at_level = (later ^ earlier) >> level == 1
        yield 2**level, first_differ_at_level & (later > earlier)


def _earlier_scores(x: Array, k: Array, decay: Array, product: Product) -> Array:
    """Returns `[..., i, j]`: x[i] times k[j] as it has decayed by token i. It is zero unless j is before i."""
    tokens = x.shape[-2]
    if decay.shape[-1] == 1:
        is_earlier = np.tri(tokens, k=-1, dtype=bool)
        return product(x, k.mT) * jnp.exp(jnp.where(is_earlier, decay - decay.mT, -jnp.inf))

    # A decay for each channel must go into the factors. It is split at a token between the two.
    scores = jnp.zeros(())
    index = np.arange(tokens)
    for half, pairs in _halves(tokens):
        middle = index - index % (2 * half) + half  # the first token of the later half of each token's block
        direction = np.where(index >= middle, 1, -1)[:, None]
        to_middle = jnp.exp(direction * (decay - decay[..., middle, :]))
        scores = jnp.where(pairs, product(x * to_middle, (k * to_middle).mT), scores)
    return scores


def inverse_of_one_plus(lower: Array, product: Product) -> Array:
    """Inverts the identity plus what lies below the diagonal of `lower`, by doubling the blocks on the diagonal.

    The series of the matrix's powers takes as many products, but loses every digit where a token repeats.
    """
    (_, neighbours), *larger = _halves(lower.shape[-1])
    inverse = jnp.eye(lower.shape[-1]) - jnp.where(neighbours, lower, 0)
    for _, pairs in larger:
        inverse -= product(product(inverse, jnp.where(pairs, lower, 0)), inverse)
    return inverse
