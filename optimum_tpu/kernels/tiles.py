"""Cuts runs of rows, such as a step's sequences or an expert's tokens, into tiles that never straddle two runs."""

import jax.numpy as jnp
from jax import Array


def tiles(starts: Array, rows: int, size: int) -> Array:
    """Run i is rows `starts[i]` to `starts[i + 1]`. Returns `[3, tiles]`: each tile's run, first row and row count.

    There are enough tiles for any runs over `rows` rows. Those that are left over come last, and have no rows.
    """
    runs = len(starts) - 1
    each = -(-jnp.diff(starts) // size)
    ends = jnp.where(jnp.tri(runs, dtype=bool), each, 0).sum(1)
    tile = jnp.arange(min(rows, (rows + runs * (size - 1)) // size))
    run = jnp.minimum((tile[:, None] >= ends).sum(1), runs - 1)
    first = starts[run] + (tile - (ends - each)[run]) * size
    return jnp.stack([run, first, jnp.clip(starts[run + 1] - first, 0, size)]).astype(jnp.int32)
