"""Computes a quantized product by the path that suits its format and the device."""

from importlib import import_module
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optimum_tpu.graph.formats import Element
from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.graph.quantized import QuantizedProduct
from optimum_tpu.kernels import products
from optimum_tpu.kernels.experts import experts_path, routing
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.kernels.quantized import activations, portable
from optimum_tpu.kernels.quantized.portable import Arrays

_MOST_ROWS = 256  # for a kernel to widen a dense matrix of 8 bits for each tile of them, and not XLA once for all


def kernel_name(layer: QuantizedProduct, target: Target) -> str:
    if layer.format.group:
        return _path(layer, target).NAME
    if layer.experts:
        return experts_path(layer.tuned, target.platform).NAME
    return "8-bit arithmetic" if activations.can_round(layer, target) else PORTABLE


def quantized_linear(layer: QuantizedProduct, arrays: Arrays, target: Target) -> Array:
    """Multiplies `x` `[..., inputs]` by the layer's matrix. `arrays` has the layer's inputs by their names."""
    x = arrays["x"]
    rows = x.reshape(-1, layer.inputs)
    multiply = _in_groups if layer.format.group else _by_row
    dtype = products.unscaled_dtype(x)
    if activations.are_rounded(layer, len(rows), target):
        steps, scales = activations.rounded(rows, layer.format.element)
        out = multiply(layer, {**arrays, "x": steps}, target, dtype) * scales
    else:
        out = multiply(layer, {**arrays, "x": rows}, target, dtype)
    if layer.format.has_row_scales:
        scales = arrays["row_scales"]
        out = out * (routing.dispatch(scales[arrays["ids"]], arrays["ids"]) if layer.experts else scales)
    return out.astype(x.dtype).reshape(*x.shape[:-1], layer.outputs)


def _path(layer: QuantizedProduct, target: Target) -> ModuleType:
    """Returns the module whose `product` computes a layer that has groups."""
    if layer.tuned and target.platform != "cpu":
        tuned = import_module(f"{__package__}.{target.platform}")  # a JAX may lack another platform's Pallas
        if tuned.serves(layer):
            return tuned
    return portable


def _in_groups(layer: QuantizedProduct, arrays: Arrays, target: Target, dtype: np.dtype) -> Array:
    x = arrays["x"]
    is_widened = layer.format.element.bits == 8 and x.dtype.itemsize > 1
    is_expanded = is_widened and len(x) > _MOST_ROWS and not layer.experts
    return (portable if is_expanded else _path(layer, target)).product(layer, arrays, target, dtype)


def _by_row(layer: QuantizedProduct, arrays: Arrays, target: Target, dtype: np.dtype) -> Array:
    """Multiplies by values without groups, which a plain product widens as it reads them."""
    x = arrays["x"]
    values = arrays["values"]
    if layer.experts:
        return experts_path(layer.tuned, target.platform).grouped_product(x, values, arrays["ids"], dtype)
    if x.dtype != values.dtype:
        return products.linear(target.platform, x, values, dtype)
    sum_dtype = jnp.int32 if layer.format.element is Element.INT8 else dtype
    return lax.dot_general(x, values, products.CONTRACT, preferred_element_type=sum_dtype)
