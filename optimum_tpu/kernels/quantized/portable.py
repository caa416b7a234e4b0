"""The product with a matrix that has groups, in plain XLA: the matrix is expanded on its way into a plain product."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optimum_tpu.graph.formats import EXPONENT_BIAS, FP4_VALUES, Element
from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.graph.quantized import INT4_OFFSET, PLANES, QuantizedProduct
from optimum_tpu.kernels import products
from optimum_tpu.kernels.experts.portable import by_tiles
from optimum_tpu.kernels.protocol import Target

NAME = PORTABLE
Arrays = Mapping[str, Array]  # by the names of the layer's inputs


@partial(jax.jit, static_argnames=("layer", "target", "dtype"))
def product(layer: QuantizedProduct, arrays: Arrays, target: Target, dtype: np.dtype) -> Array:
    """Multiplies the rows `x` `[rows, inputs]` by the matrix, leaving out its `row_scales`.

    The result is in `dtype` or in float32.
    """
    x = arrays["x"]
    parts = grouped_parts(arrays)
    if layer.experts:

        def matrix(expert: Array) -> Array:
            return expanded(layer, {name: part[expert] for name, part in parts.items()}).T

        return by_tiles(x, matrix, layer.experts, layer.outputs, arrays["ids"], dtype)

    def some_outputs(start: Array | int, size: int) -> Array:
        def own(name: str, part: Array) -> Array:
            return lax.dynamic_slice_in_dim(part, start, size, layer.output_dim(name) % part.ndim)

        return expanded(layer, {name: own(name, part) for name, part in parts.items()})

    if target.platform == "cpu":
        return products.widening(x, some_outputs, (layer.outputs, layer.inputs))
    weight = expanded(layer, parts) + products.zero_after(x)
    return products.linear(target.platform, x, weight.astype(x.dtype), dtype)


def grouped_parts(arrays: Arrays) -> Arrays:
    """Picks the arrays that a matrix with groups is expanded from."""
    return {name: arrays[name] for name in ("values", "scales", "zeros") if name in arrays}


def expanded(layer: QuantizedProduct, parts: Arrays) -> Array:
    """Returns `[outputs, inputs]` in float32, from the arrays of one matrix or of some of its outputs."""
    blocks = parts["values"].transpose((2, 0, 1) if layer.outputs_last else (1, 0, 2))
    grouped = _numbers(blocks, layer.format.element).reshape(len(blocks), len(parts["scales"]), -1)
    if "zeros" in parts:
        grouped -= parts["zeros"].T[..., None]
    return (grouped * scale_numbers(parts["scales"]).T[..., None]).reshape(len(blocks), -1)


def _numbers(values: Array, element: Element) -> Array:
    """Returns the float32 numbers in `values`. Words `[..., WORDS]` give `[..., PLANES, WORDS]`."""
    if element.bits == 8:
        return values.astype(jnp.float32)
    codes = (values[..., None, :] >> 4 * jnp.arange(PLANES, dtype=values.dtype)[:, None]) & 15
    return _code_numbers(codes.astype(jnp.int32), element)


def planes(values: Array, element: Element) -> list[Array]:
    """Returns the float32 numbers in each plane of `values`, for a kernel. Values of 8 bits have one plane."""
    if element is Element.FP8:
        return [values.astype(jnp.float32)]
    wide = values.astype(jnp.int32)
    if element is Element.INT8:
        return [wide.astype(jnp.float32)]
    return [_code_numbers(wide >> 4 * plane & 15, element) for plane in range(PLANES)]


def _code_numbers(codes: Array, element: Element) -> Array:
    """Returns what codes of 4 bits stand for, in float32. It is arithmetic, so that a kernel can use it too."""
    if element is Element.INT4:
        return (codes - INT4_OFFSET).astype(jnp.float32)
    size = codes & 7
    normal = lax.bitcast_convert_type((size + 2 * (EXPONENT_BIAS - 1)) << 22, jnp.float32)  # its bits, moved into place
    magnitude = jnp.where(size < 2, size.astype(jnp.float32) * FP4_VALUES[1], normal)
    return jnp.where(codes < 8, magnitude, -magnitude)


def scale_numbers(scales: Array) -> Array:
    """Returns scales in float32, whose exponent has the same bias as a bare one."""
    if jnp.issubdtype(scales.dtype, jnp.integer):
        return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return scales.astype(jnp.float32)
