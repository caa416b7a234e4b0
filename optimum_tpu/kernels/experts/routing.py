"""Sorts tokens by their experts and sums the results again, as the markers `dispatch` and `combine` say."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array


def _order(ids: Array) -> Array:
    return jnp.argsort(ids.reshape(-1), stable=True)


@jax.jit
def dispatch(x: Array, ids: Array) -> Array:
    """Turns x `[T, k, F]` into rows `[T * k, F]`, in the order of their experts, ids `[T, k]`."""
    return x[jnp.divmod(_order(ids), ids.shape[1])]


@partial(jax.jit, static_argnames="experts")
def combine(rows: Array, gates: Array, ids: Array, experts: int) -> Array:
    """Returns `[T, F]`: the sum of each token's rows, times gates `[T, k]`."""
    places = jnp.zeros(ids.size, jnp.int32).at[_order(ids)].set(jnp.arange(ids.size), unique_indices=True)
    weighted = rows[places.reshape(ids.shape)].astype(jnp.float32) * gates[..., None]
    return jnp.where(ids[..., None] < experts, weighted, 0).sum(1).astype(rows.dtype)


def first_rows(ids: Array, experts: int) -> Array:
    """Returns `[experts + 1]`: where each expert's dispatched rows start, and where the last one's stop."""
    return (ids.reshape(-1) < jnp.arange(experts + 1)[:, None]).sum(1, dtype=jnp.int32)
