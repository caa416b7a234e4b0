"""The grouped product of experts in plain XLA: a loop over tiles of rows. An expert with no token is never read."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.kernels.experts.routing import first_rows
from optimum_tpu.kernels.products import precision
from optimum_tpu.kernels.tiles import tiles

NAME = PORTABLE
_TILE_ROWS = 32


@partial(jax.jit, static_argnames="dtype")
def grouped_product(rows: Array, weight: Array, ids: Array, dtype: np.dtype) -> Array:
    """Multiplies the dispatched rows `[T * k, in]` by their experts' matrices `[experts, in, out]`."""
    experts, _, outputs = weight.shape
    return by_tiles(rows, lambda expert: weight[expert], experts, outputs, ids, dtype)


def by_tiles(
    rows: Array, matrix_of: Callable[[Array], Array], experts: int, outputs: int, ids: Array, dtype: np.dtype
) -> Array:
    """Multiplies dispatched rows by their experts' matrices `[in, out]`, each of which is made as it is needed."""
    size = min(len(ids), _TILE_ROWS)
    expert, first, count = tiles(first_rows(ids, experts), len(rows), size)
    padded = jnp.pad(rows, ((0, size), (0, 0)))

    def multiply(i: Array, out: Array) -> Array:
        """Computes tile i. What it writes past its expert's rows, the next tile writes over."""
        x = lax.dynamic_slice_in_dim(padded, first[i], size)
        matrix = matrix_of(expert[i]).astype(x.dtype)
        product = jnp.dot(x, matrix, precision=precision(x), preferred_element_type=jnp.float32)
        return lax.dynamic_update_slice_in_dim(out, product.astype(dtype), first[i], 0)

    out = jnp.zeros((len(padded), outputs), dtype)
    return lax.fori_loop(0, (count > 0).sum(), multiply, out)[: len(rows)]
