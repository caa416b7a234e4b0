"""Cuts runs of rows, such as a step's sequences or an expert's tokens, into tiles that never straddle two runs."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.batch import Batch

_DRAFTS_SPAN = 16  # holds a token and all its drafts


def running_sum(x: Array) -> Array:
    """Sums a short vector as one small kernel, where `cumsum` takes several."""
    return jnp.where(jnp.tri(len(x), dtype=bool), x.astype(jnp.int32), 0).sum(1)


def most_tiles(rows: int, runs: int, size: int) -> int:
    return min(rows, (rows + runs * (size - 1)) // size)


def tiles(starts: Array, rows: int, size: int) -> Array:
    """Returns `[3, tiles]`: each tile's run, first row and row count. Run i is rows `starts[i]` to `starts[i + 1]`.

    There are enough tiles for any runs over `rows` rows. Those that are left over come last, and have no rows.
    """
    runs = len(starts) - 1
    tiles_in_run = ceil_div(jnp.diff(starts), size)
    tiles_so_far = running_sum(tiles_in_run)
    tile = jnp.arange(most_tiles(rows, runs, size))
    run = jnp.minimum((tile[:, None] >= tiles_so_far).sum(1), runs - 1)
    first_row = starts[run] + (tile - (tiles_so_far - tiles_in_run)[run]) * size
    row_count = jnp.clip(starts[run + 1] - first_row, 0, size)
    return jnp.stack([run, first_row, row_count]).astype(jnp.int32)


def map_tiles(
    compute: Callable[..., Array], inputs: Sequence[Array], row: ShapeDtypeStruct, batch: Batch, group: int, span: int
) -> Array:
    """Returns a `row` for each of a step's tokens, computed for `group` decodes or `span` of a prompt's at a time.

    `compute` does G tiles, each of Q tokens of one sequence. It takes `[G, Q, ...]` of each of the inputs `[T, ...]`,
    positions `[G, Q]` and table `[G, pages]`, and gives `[G, Q, *row]`.
    """
    tokens = len(batch.positions)
    if tokens == 1:
        return compute(*(x[None] for x in inputs), batch.positions[None], batch.table)[0]
    group = min(group, len(batch.lengths))
    span = min(span, tokens)
    if tokens <= len(batch.lengths):  # such a step may verify drafts, and each sequence pays for a whole tile
        span = min(span, _DRAFTS_SPAN)
    inputs = [jnp.pad(x, [(0, span)] + [(0, 0)] * (x.ndim - 1)) for x in inputs]

    def decode(i: Array, out: Array) -> Array:
        members = jnp.minimum(i * group + jnp.arange(group), batch.decodes - 1)
        result = compute(*(x[members, None] for x in inputs), batch.positions[members, None], batch.table[members])
        return lax.dynamic_update_slice_in_dim(out, result[:, 0], i * group, 0)

    def prefill(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Computes one tile of a prompt. What it writes past its sequence's end, the next tile writes over."""
        token, out = state
        owner = batch.owners[token]
        count = jnp.minimum(span, batch.starts[owner + 1] - token)
        positions = batch.positions[token] + jnp.minimum(jnp.arange(span), count - 1)
        own_inputs = (lax.dynamic_slice_in_dim(x, token, span)[None] for x in inputs)
        result = compute(*own_inputs, positions[None], batch.table[owner][None])
        return token + count, lax.dynamic_update_slice_in_dim(out, result[0], token, 0)

    out = jnp.zeros((tokens + span, *row.shape), row.dtype)
    out = lax.fori_loop(0, ceil_div(batch.decodes[0], group), decode, out)
    _, out = lax.while_loop(lambda state: state[0] < batch.starts[-1], prefill, (batch.decodes[0], out))
    return out[:tokens]
