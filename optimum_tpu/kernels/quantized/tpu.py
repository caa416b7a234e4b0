"""The product with a matrix that has groups, as a Pallas kernel for a TPU. It unpacks the values in VMEM."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.quantized import BLOCK, QuantizedProduct
from optimum_tpu.graph.splits import LANES
from optimum_tpu.kernels.experts.routing import first_rows
from optimum_tpu.kernels.products import precision
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.kernels.quantized import portable
from optimum_tpu.kernels.quantized.portable import Arrays
from optimum_tpu.kernels.tiles import tiles

NAME = "TPU kernel"
_FEWEST_ROWS = 16  # of a 16-bit type in one register
_MOST_ROWS = 256
_MOST_OUTPUTS = 512
_MOST_BLOCKS = 16  # of inputs, that are fetched at a time
_VMEM_BYTES = 16 * 2**20  # all that the smallest chip has
_MOST_SCALES = 2**17  # in a tile of outputs. They are all held in VMEM.


def serves(layer: QuantizedProduct) -> bool:
    return layer.format.group in (16, 32, 64, BLOCK)


@partial(jax.jit, static_argnames=("layer", "target", "dtype"))
def product(layer: QuantizedProduct, arrays: Arrays, target: Target, dtype: np.dtype) -> Array:
    """Multiplies the rows `x` by the matrix, as `portable.product` does."""
    x = arrays["x"]
    parts = portable.grouped_parts(arrays)
    size = min(max(_FEWEST_ROWS, pl.next_power_of_2(len(x) // (layer.experts or 1))), _MOST_ROWS)
    if not layer.experts:
        count = ceil_div(len(x), size)
        tiled = jnp.pad(x, ((0, count * size - len(x)), (0, 0))).reshape(count, size, -1)
        stacks = {name: part[None] for name, part in parts.items()}
        return _by_tiles(layer, tiled, stacks, jnp.zeros(count, jnp.int32), count, dtype)[: len(x)]

    # A block of memory cannot start at any row, so each expert's rows are moved to tiles of their own, and back.
    experts, first, counts = tiles(first_rows(arrays["ids"], layer.experts), len(x), size)
    tiled = x[jnp.minimum(first[:, None] + jnp.arange(size), len(x) - 1)]
    out = _by_tiles(layer, tiled, parts, experts, jnp.maximum((counts > 0).sum(), 1), dtype)
    rows = jnp.arange(len(x))
    tile = (rows[:, None] >= first[1:]).sum(1, where=counts[1:] > 0)
    return out[tile * size + jnp.minimum(rows - first[tile], size - 1)]


def _by_tiles(
    layer: QuantizedProduct, x: Array, parts: Arrays, experts: Array, used: Array | int, dtype: np.dtype
) -> Array:
    """Multiplies the first `used` of `[tiles, rows, inputs]` by their experts. Returns `[tiles * rows, outputs]`."""
    count, rows, _ = x.shape
    _, blocks, stored_width, _ = parts["values"].shape
    groups = parts["scales"].shape[1]
    widths = range(LANES, _MOST_OUTPUTS + 1, LANES)
    width = max((w for w in widths if layer.outputs % w == 0 and groups * w <= _MOST_SCALES), default=LANES)
    depth = min(blocks, _MOST_BLOCKS)
    by_group = [name for name in parts if name != "values"]

    specs = {
        "x": pl.BlockSpec((None, rows, depth * BLOCK), lambda column, tile, step, _: (tile, 0, step)),
        "values": pl.BlockSpec(
            (None, depth, stored_width, width), lambda column, tile, step, experts: (experts[tile], step, 0, column)
        ),
    }
    for name in by_group:
        specs[name] = pl.BlockSpec((None, groups, width), lambda column, tile, _, experts: (experts[tile], 0, column))
    return pl.pallas_call(
        partial(_kernel, layer=layer),
        out_shape=jax.ShapeDtypeStruct((count * rows, layer.outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(layer.outputs // width, used, ceil_div(blocks, depth)),
            in_specs=[specs],
            out_specs=pl.BlockSpec((rows, width), lambda column, tile, *_: (tile, column)),
            scratch_shapes=[
                pltpu.VMEM((rows, width), jnp.float32),
                {name: pltpu.VMEM((groups, width), jnp.float32) for name in by_group},
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
        ),
        name="quantized_product",
    )(experts, {"x": x, **parts})


def _kernel(
    experts_ref: Any,
    refs: Mapping[str, Any],
    out_ref: Any,
    sums_ref: Any,
    wide: Mapping[str, Any],
    *,
    layer: QuantizedProduct,
) -> None:
    """Adds some blocks of inputs to the sums of one tile of rows and outputs."""
    step = pl.program_id(2)
    depth = len(refs["values"])
    group = layer.format.group
    assert group

    @pl.when(step == 0)
    def _() -> None:
        sums_ref[...] = jnp.zeros_like(sums_ref)
        # Only rows of 32 bits can be picked by an index that is computed.
        wide["scales"][...] = portable.scale_numbers(refs["scales"][...])
        if "zeros" in wide:
            wide["zeros"][...] = refs["zeros"][...].astype(jnp.int32).astype(jnp.float32)

    def accumulate(block: Array, _: None) -> None:
        numbers = jnp.concatenate(portable.planes(refs["values"][block], layer.format.element))
        strips = []
        for start in range(0, BLOCK, group):
            own = pl.ds((step * depth + block) * (BLOCK // group) + start // group, 1)
            strip = numbers[start : start + group]
            if "zeros" in wide:
                strip -= wide["zeros"][own]
            strips.append(strip * wide["scales"][own])
        x = refs["x"][:, pl.ds(pl.multiple_of(block * BLOCK, BLOCK), BLOCK)]
        matrix = jnp.concatenate(strips).astype(x.dtype)
        sums_ref[...] += jnp.dot(x, matrix, precision=precision(x), preferred_element_type=jnp.float32)

    lax.fori_loop(0, jnp.minimum(depth, layer.inputs // BLOCK - step * depth), accumulate, None)

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        out_ref[...] = sums_ref[...].astype(out_ref.dtype)
