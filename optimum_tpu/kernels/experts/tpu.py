"""The grouped product of experts on a TPU: XLA's `ragged_dot`, which only there does just the routed work."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from optimum_tpu.arithmetic import round_down
from optimum_tpu.graph.splits import LANES
from optimum_tpu.kernels.experts.routing import first_rows
from optimum_tpu.kernels.products import precision

NAME = "TPU kernel"
_SUBLANES = 16  # rows of a 16-bit type in one register
_FEWEST_ROWS = 128  # in a tile. An expert costs a whole tile, however few of its rows it has.
_MOST_ROWS = 512
_WIDEST = 1024  # MaxText's tiles are 512 by 1,024 by 1,024
_VMEM_BYTES = 12 * 2**20  # of the 16 MiB that XLA gives one operation on the smallest chip


class Tiling(NamedTuple):
    rows: int
    inputs: int
    outputs: int

    def vmem_bytes(self, itemsize: int) -> int:
        """Counts two buffers for each operand and the result, and the sums in float32."""
        result = self.rows * self.outputs
        return 2 * itemsize * (self.rows * self.inputs + self.inputs * self.outputs + result) + 4 * result


def _divisors(size: int, step: int, most: int) -> list[int]:
    """Lists the multiples of `step` that divide `size`, from `most` down. A size that has none is not cut."""
    return [tile for tile in range(round_down(most, step), 0, -step) if size % tile == 0] or [size]


def tiling(rows: int, weight_shape: tuple[int, ...], itemsize: int) -> Tiling:
    """Returns the largest tiles that divide the operands and fit VMEM, or failing that the smallest."""
    experts, inputs, outputs = weight_shape
    most_rows = min(max(rows // experts, _FEWEST_ROWS), _MOST_ROWS)
    candidates = [
        Tiling(tile_rows, tile_inputs, tile_outputs)
        for tile_rows in _divisors(rows, _SUBLANES, most_rows)
        for tile_inputs in _divisors(inputs, LANES, _WIDEST)
        for tile_outputs in _divisors(outputs, LANES, _WIDEST)
    ]
    return next((tiles for tiles in candidates if tiles.vmem_bytes(itemsize) <= _VMEM_BYTES), candidates[-1])


@partial(jax.jit, static_argnames="dtype")
def grouped_product(rows: Array, weight: Array, ids: Array, dtype: np.dtype) -> Array:
    """Multiplies the dispatched rows `[T * k, in]` by their experts' matrices `[experts, in, out]`."""
    sizes = jnp.diff(first_rows(ids, len(weight)))
    tiles = tiling(len(rows), weight.shape, rows.dtype.itemsize)
    with set_xla_metadata(ragged_dot_tiling=",".join(map(str, tiles))):
        return lax.ragged_dot(rows, weight, sizes, precision(rows), dtype)
