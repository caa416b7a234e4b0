"""Writes a step's rows `[T, ...]` into a cache `[pages, page size, ...]`, in place."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.batch import Batch
from optimum_tpu.kernels.protocol import Target

_FEW_TOKENS = 16  # that are scattered together, and in the longest chunk that is scattered


def write(cache: Array, rows: Array, batch: Batch, target: Target) -> Array:
    """Writes in the platform's way. A TPU scatters one row after another, and the others as fast as they copy."""
    return (write_by_page if target.platform == "tpu" else write_by_token)(cache, rows, batch)


def _scatter(cache: Array, rows: Array, pages: Array, places: Array) -> Array:
    """Writes each row to its page and place, and drops the rows whose page is past the last one."""
    places = jnp.where(pages < len(cache), places, jnp.arange(len(rows)))  # dropped rows must not share an index either
    return cache.at[pages, places].set(rows, mode="drop", unique_indices=True)


@jax.jit
def write_by_token(cache: Array, rows: Array, batch: Batch) -> Array:
    places = batch.positions % cache.shape[1]
    if len(rows) == 1:  # a step's only token cannot be padding, so the old row need not be read
        corner = (batch.pages[0], places[0]) + (0,) * (rows.ndim - 1)
        return lax.dynamic_update_slice(cache, rows[None], corner)
    return _scatter(cache, rows, batch.pages, places)


@jax.jit
def write_by_page(cache: Array, rows: Array, batch: Batch) -> Array:
    """Makes one write for each token that decodes or is a draft, and one for each page that a prompt touches."""
    if len(rows) <= _FEW_TOKENS:
        return write_by_token(cache, rows, batch)
    is_long = jnp.diff(batch.starts) > _FEW_TOKENS
    first_long = jnp.where(is_long, batch.starts[:-1], batch.starts[-1]).min()  # where that chunk starts
    return _write_pages(_write_tokens(cache, rows, batch, first_long), rows, batch, first_long)


def _write_tokens(cache: Array, rows: Array, batch: Batch, stop: Array) -> Array:
    """Scatters the rows before `stop`, a few at a time: a row that is dropped costs as much as any other."""
    pages = jnp.where(jnp.arange(len(rows)) < stop, batch.pages, len(cache))
    places = batch.positions % cache.shape[1]

    def write_few(i: Array, cache: Array) -> Array:
        few = (lax.dynamic_slice_in_dim(x, i * _FEW_TOKENS, _FEW_TOKENS) for x in (rows, pages, places))
        return _scatter(cache, *few)

    return lax.fori_loop(0, ceil_div(stop, _FEW_TOKENS), write_few, cache)


def _write_pages(cache: Array, rows: Array, batch: Batch, start: Array) -> Array:
    """Writes the rows from `start` on, a page at a time."""
    size = cache.shape[1]
    padded = jnp.pad(rows, [(size, size)] + [(0, 0)] * (rows.ndim - 1))
    places = jnp.arange(size).reshape(size, *[1] * (rows.ndim - 1))

    def write_page(state: tuple[Array, Array]) -> tuple[Array, Array]:
        token, cache = state
        page = batch.pages[token]
        first = batch.positions[token] % size
        count = jnp.minimum(size - first, batch.starts[batch.owners[token] + 1] - token)
        new = lax.dynamic_slice_in_dim(padded, size + token - first, size)
        merged = jnp.where((places >= first) & (places < first + count), new, cache[page])
        return token + count, lax.dynamic_update_index_in_dim(cache, merged, page, 0)

    _, cache = lax.while_loop(lambda state: state[0] < batch.starts[-1], write_page, (start, cache))
    return cache
