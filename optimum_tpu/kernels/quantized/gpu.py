"""The product with a matrix that has groups, as a Pallas kernel for a GPU. It unpacks the values in registers.

The matrix is the left operand, since that one may come from registers, and the right may have as few as 8 rows.
"""

from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.formats import Element
from optimum_tpu.graph.quantized import BLOCK, WORDS, QuantizedProduct
from optimum_tpu.kernels import products
from optimum_tpu.kernels.experts.routing import first_rows
from optimum_tpu.kernels.gpu_offsets import widen_offsets
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.kernels.quantized import gpu_instructions, portable
from optimum_tpu.kernels.quantized.portable import Arrays
from optimum_tpu.kernels.tiles import most_tiles, tiles

NAME = "GPU kernel"
Strip = tuple[Array, Array]  # numbers `[outputs, n]` and rows `[rows, n]`, for the same inputs
_OUTPUTS = 128  # of one program
_FEWEST_ROWS = 8
_CORES = 132  # of an H100
_FEWEST_BLOCKS = 4  # of a program that shares its outputs with others


class Tiling(NamedTuple):
    rows: int
    shares: int  # into which the inputs are cut, so that few rows keep the whole GPU reading
    blocks: int  # in each share. A loop of a fixed length is faster.


def serves(layer: QuantizedProduct) -> bool:
    return layer.dtype.itemsize == 2 and layer.format.group in (16, 32, 64, BLOCK)


def tiling(layer: QuantizedProduct, rows: int) -> Tiling:
    """Cuts the inputs into as many shares as the GPU runs at once. With more, the last would run alone."""
    bits = layer.format.element.bits
    blocks = layer.inputs // BLOCK
    usual_rows = rows // layer.experts + 1 if layer.experts else rows
    size = min(max(_FEWEST_ROWS, pl.next_power_of_2(usual_rows)), 64 if bits == 8 else 128)
    programs = most_tiles(rows, layer.experts or 1, size) * layer.outputs // _OUTPUTS
    shares = min(_programs_per_core(size, bits) * _CORES // programs, blocks // _FEWEST_BLOCKS)
    share_blocks = ceil_div(blocks, max(1, shares))
    return Tiling(size, ceil_div(blocks, share_blocks), share_blocks)


def _programs_per_core(rows: int, bits: int) -> int:
    """Returns how many programs with tiles of this many rows a core's registers hold."""
    if rows >= 64:
        return 2
    return 7 if rows == _FEWEST_ROWS and bits == 4 else 4


@partial(jax.jit, static_argnames=("layer", "target", "dtype", "interpret"))
def product(layer: QuantizedProduct, arrays: Arrays, target: Target, dtype: np.dtype, interpret: bool = False) -> Array:
    """Multiplies as `portable.product` does. The rows `x` may also be in fp8, if the values are."""
    widen_offsets()
    x = arrays["x"]
    sizes = tiling(layer, len(x))
    operands = {"x": x, "values": arrays["values"].reshape(-1, *arrays["values"].shape[-2:])}
    operands |= {name: arrays[name].reshape(-1, layer.outputs) for name in ("scales", "zeros") if name in arrays}
    if layer.experts:
        operands["tiles"] = tiles(first_rows(arrays["ids"], layer.experts), len(x), sizes.rows)
    share_dtype = jnp.float32 if sizes.shares > 1 else dtype
    shares = pl.pallas_call(
        partial(_kernel, layer=layer, sizes=sizes, interpret=interpret),
        out_shape=jax.ShapeDtypeStruct((sizes.shares, len(x), layer.outputs), share_dtype),
        grid=(most_tiles(len(x), layer.experts or 1, sizes.rows), layer.outputs // _OUTPUTS, sizes.shares),
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="quantized_product",
    )(operands)
    return reduce(jnp.add, list(shares))  # XLA joins additions to the next operation, where a `sum` takes a kernel


def _kernel(refs: Mapping[str, Any], out_ref: Any, *, layer: QuantizedProduct, sizes: Tiling, interpret: bool) -> None:
    """Computes some outputs for one tile of rows, over one share of the inputs."""
    tile, column, share = map(pl.program_id, range(3))
    if layer.experts:
        expert, first, count = (refs["tiles"][i, tile] for i in range(3))
    else:
        expert = 0
        first = tile * sizes.rows
        count = jnp.minimum(sizes.rows, len(refs["x"]) - tile * sizes.rows)
    offsets = jnp.arange(sizes.rows)
    rows = first + jnp.minimum(offsets, count - 1)
    outputs = pl.ds(column * _OUTPUTS, _OUTPUTS)
    blocks = layer.inputs // BLOCK
    element = layer.format.element
    group = layer.format.group
    assert group

    def groups_of(block: Array) -> list[Arrays]:
        """Loads the scales and zeros of each group in a block. Past the last block, the scales are 0."""
        start = (expert * blocks + block) * (BLOCK // group)
        load = partial(plgpu.load, mask=block < blocks, other=0.0)
        names = sorted(refs.keys() & {"scales", "zeros"})
        return [{name: load(refs[name].at[start + i, outputs]) for name in names} for i in range(BLOCK // group)]

    def strips_of(block: Array) -> list[list[Strip]]:
        """Loads the values and the rows of each group in a block."""
        strips: list[list[Strip]] = [[] for _ in range(BLOCK // group)]
        stored_width = refs["values"].shape[-1]
        width = min(group, stored_width)
        for start in range(0, stored_width, width):
            values = refs["values"][expert * blocks + block, outputs, pl.ds(start, width)]
            for plane, numbers in enumerate(_planes(values, element, refs["x"].dtype, interpret)):
                offset = plane * WORDS + start
                x = refs["x"][rows[:, None], block * BLOCK + offset + jnp.arange(width)[None]]
                strips[offset // group].append((numbers, x))
        return strips

    first_block = share * sizes.blocks
    # Scales apply to the sums, and not to the values, where the sums are fewer. So do those of 8 bits, which may be too
    # small for float16.
    scale_last = (sizes.rows == _FEWEST_ROWS and group >= WORDS) or element.bits == 8

    def accumulate(i: Array, state: tuple[Array, list[Arrays]]) -> tuple[Array, list[Arrays]]:
        sums, groups = state
        block = first_block + i
        next_groups = groups_of(block + 1)  # Triton fetches the values ahead by itself, but not these
        for strips, own in zip(strips_of(jnp.minimum(block, blocks - 1)), groups):
            sums = _add_group(sums, strips, own, scale_last, interpret)
        return sums, next_groups

    @pl.when(count > 0)
    def _() -> None:
        zeros = jnp.zeros((_OUTPUTS, sizes.rows), jnp.float32)
        sums, _ = lax.fori_loop(0, sizes.blocks, accumulate, (zeros, groups_of(first_block)))
        places = out_ref.at[share, first + offsets[None], outputs.start + jnp.arange(_OUTPUTS)[:, None]]
        plgpu.store(places, sums.astype(out_ref.dtype), mask=offsets[None] < count)


def _planes(values: Array, element: Element, dtype: np.dtype, interpret: bool) -> list[Array]:
    if values.dtype == dtype:
        return [values]
    if interpret:
        return [plane.astype(dtype) for plane in portable.planes(values, element)]
    return gpu_instructions.planes(values, element, dtype)


def _add_group(sums: Array, strips: list[Strip], group: Arrays, scale_last: bool, interpret: bool) -> Array:
    """Adds one group's products to `[outputs, rows]`. `scale_last` scales their sum, which takes more registers."""
    scales = portable.scale_numbers(group["scales"])[:, None]

    def product(numbers: Array, x: Array) -> Array:
        if x.dtype.itemsize == 1 and not interpret:
            return gpu_instructions.fp8_product(numbers, x)
        if "zeros" in group:
            numbers -= group["zeros"].astype(x.dtype)[:, None]
        if not scale_last:
            numbers *= scales.astype(x.dtype)
        return lax.dot_general(numbers, x, products.CONTRACT, preferred_element_type=jnp.float32)

    terms = [product(*strip) for strip in strips]
    return sums + reduce(jnp.add, terms) * scales if scale_last else reduce(jnp.add, terms, sums)
