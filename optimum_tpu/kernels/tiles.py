"""Cuts runs of rows, such as a step's sequences or an expert's tokens, into tiles that never straddle two runs."""

import jax.numpy as jnp
from jax import Array

from optimum_tpu.arithmetic import ceil_div


def tiles(starts: Array, rows: int, size: int) -> Array:
    """Returns `[3, tiles]`: each tile's run, first row and row count. Run i is rows `starts[i]` to `starts[i + 1]`.

    There are enough tiles for any runs over `rows` rows. Those that are left over come last, and have no rows.
    """
    runs = len(starts) - 1
    tiles_in_run = ceil_div(jnp.diff(starts), size)
    tiles_so_far = jnp.where(jnp.tri(runs, dtype=bool), tiles_in_run, 0).sum(1)  # a running sum
    most_tiles = min(rows, (rows + runs * (size - 1)) // size)
    tile = jnp.arange(most_tiles)
    run = jnp.minimum((tile[:, None] >= tiles_so_far).sum(1), runs - 1)
    first_row = starts[run] + (tile - (tiles_so_far - tiles_in_run)[run]) * size
    row_count = jnp.clip(starts[run + 1] - first_row, 0, size)
    return jnp.stack([run, first_row, row_count]).astype(jnp.int32)
