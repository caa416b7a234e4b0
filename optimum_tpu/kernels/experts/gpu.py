"""The grouped product of experts as a Pallas kernel for a GPU. An expert with no token is never read."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from optimum_tpu.kernels.experts.routing import first_rows
from optimum_tpu.kernels.gpu_offsets import widen_offsets
from optimum_tpu.kernels.products import precision
from optimum_tpu.kernels.tiles import tiles

NAME = "GPU kernel"


class _Block(NamedTuple):
    rows: int
    inputs: int  # that are multiplied at a time
    outputs: int


def _kernel(rows_ref: Any, weight_ref: Any, tiles_ref: Any, out_ref: Any, *, block: _Block) -> None:
    """Computes some of the outputs for one tile of rows."""
    size, depth, width = block
    inputs = rows_ref.shape[1]
    outputs = out_ref.shape[1]
    expert, first, count = (tiles_ref[i, pl.program_id(1)] for i in range(3))
    columns = pl.program_id(0) * width + jnp.arange(width)[None]

    @pl.when(count > 0)
    def _() -> None:
        offsets = jnp.arange(size)[:, None]

        def accumulate(i: Array, out: Array) -> Array:
            across = i * depth + jnp.arange(depth)[None]
            down = i * depth + jnp.arange(depth)[:, None]
            x = plgpu.load(rows_ref.at[first + offsets, across], mask=(offsets < count) & (across < inputs), other=0)
            inside = (down < inputs) & (columns < outputs)
            weight = plgpu.load(weight_ref.at[expert * inputs + down, columns], mask=inside, other=0.0)
            return out + jnp.dot(x, weight.astype(x.dtype), precision=precision(x), preferred_element_type=jnp.float32)

        out = lax.fori_loop(0, pl.cdiv(inputs, depth), accumulate, jnp.zeros((size, width), jnp.float32))
        inside = (offsets < count) & (columns < outputs)
        plgpu.store(out_ref.at[first + offsets, columns], out.astype(out_ref.dtype), mask=inside)


@partial(jax.jit, static_argnames=("dtype", "interpret"))
def grouped_product(rows: Array, weight: Array, ids: Array, dtype: np.dtype, interpret: bool = False) -> Array:
    """Multiplies the dispatched rows `[T * k, in]` by their experts' matrices `[experts, in, out]`."""
    widen_offsets()
    experts, _, outputs = weight.shape
    size = min(128, max(16, pl.next_power_of_2(len(rows) // experts + 1)))
    block = _Block(rows=size, inputs=128 // rows.dtype.itemsize, outputs=128)
    work = tiles(first_rows(ids, experts), len(rows), size)
    return pl.pallas_call(
        partial(_kernel, block=block),
        out_shape=jax.ShapeDtypeStruct((len(rows), outputs), dtype),
        grid=(pl.cdiv(outputs, block.outputs), work.shape[1]),
        compiler_params=plgpu.CompilerParams(num_warps=8 if size == 128 else 4, num_stages=3 if size == 128 else 4),
        interpret=interpret,
        name="grouped_product",
    )(rows, weight.reshape(-1, outputs), work)
