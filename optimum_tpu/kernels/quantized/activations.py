"""Rounds a large step's rows to 8 bits, on the chips that multiply two such operands faster than 16-bit ones."""

import re

import jax.numpy as jnp
from jax import Array

from optimum_tpu.graph.formats import Element
from optimum_tpu.graph.quantized import BLOCK, QuantizedProduct
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.protocol import Target

_FEWEST_TOKENS = 512  # in a step. With fewer, reading the matrix takes much of the time.
_CHIPS = {  # by JAX's names for them
    Element.INT8: re.compile(r"TPU v[56]|NVIDIA"),
    Element.FP8: re.compile(r"TPU7|NVIDIA (G?[HB]\d|L4)"),
}


def can_round(layer: QuantizedProduct, target: Target) -> bool:
    """Tells whether the layer's large steps are multiplied in 8 bits. A model in float32 never is."""
    format = layer.format
    if not (layer.tuned and format.rounds_activations and layer.dtype.itemsize == 2):
        return False
    if format.element not in _CHIPS or not _CHIPS[format.element].match(target.device_kind):
        return False
    if format.group:  # which takes the GPU's kernel
        return target.platform == "gpu" and (format.element, format.group) == (Element.FP8, BLOCK)
    return not layer.experts


def are_rounded(layer: QuantizedProduct, rows: int, target: Target) -> bool:
    return rows >= _FEWEST_TOKENS * layer.experts_per_token and can_round(layer, target)


def rounded(x: Array, element: Element) -> tuple[Array, Array]:
    """Returns `[rows, inputs]` as 8-bit values, and a float32 scale for each row, `[rows, 1]`."""
    x = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(x).max(1, keepdims=True), 1e-12) / element.largest
    steps = x * (1 / scales)
    return (jnp.round(steps) if element is Element.INT8 else steps).astype(jax_dtype(element.dtype)), scales
