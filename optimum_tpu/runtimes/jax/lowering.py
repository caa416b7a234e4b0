"""What each operator of the graph means in JAX."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optimum_tpu.graph.ir import POINTWISE, Node
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.products import linear, precision
from optimum_tpu.runtimes.protocol import Target

AXIS = "model"
_SPELLED_DIFFERENTLY: dict[str, Callable[..., Array]] = {
    "floor_divide": jnp.floor_divide,
    "remainder": jnp.remainder,
    "pow": jnp.power,
    "maximum": lax.max,
    "minimum": lax.min,
    "round": jnp.round,
    "sigmoid": lax.logistic,
    "bitwise_right_shift": lax.shift_right_arithmetic,
}
_POINTWISE = {op: _SPELLED_DIFFERENTLY.get(op) or getattr(lax, op) for op in POINTWISE}
_REDUCTIONS: dict[str, Callable[..., Array]] = {"sum": jnp.sum, "amax": jnp.max, "amin": jnp.min, "argmax": jnp.argmax}


def _expand(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def lower(target: Target, node: Node, *inputs: Array) -> Array:
    op, shape, dtype, dim = node.op, node.shape, jax_dtype(node.dtype), node.attrs.get("dim", 0)
    if op in _POINTWISE:
        return _POINTWISE[op](*(_expand(x, shape) for x in inputs))
    if op in _REDUCTIONS:
        return _REDUCTIONS[op](inputs[0], axis=dim, keepdims=True).astype(dtype)
    if op in dispatch.OPERATORS:
        return dispatch.apply(target, node, *inputs)
    match op, inputs:
        case "full", ():
            return lax.full(shape, node.attrs["value"], dtype)
        case "constant", ():
            return jnp.asarray(np.array(node.attrs["values"], dtype).reshape(shape))
        case "arange", ():
            return lax.iota(dtype, shape[0])
        case "cast", (x,):
            return lax.convert_element_type(x, dtype)
        case "where", _:
            return lax.select(*(_expand(x, shape) for x in inputs))
        case "reshape", (x,):
            return lax.reshape(x, shape)
        case "expand", (x,):
            return _expand(x, shape)
        case "permute", (x,):
            return lax.transpose(x, node.attrs["dims"])
        case "slice", (x,):
            return lax.slice_in_dim(x, node.attrs["start"], node.attrs["stop"], node.attrs["step"], dim)
        case "cat", _:
            return lax.concatenate(inputs, dim)
        case "overwrite", (x, rows):
            return lax.dynamic_update_slice_in_dim(x, rows, 0, 0)
        case "cumsum", (x,):
            return lax.cumsum(x, dim)
        case "topk", (x,):
            return jnp.moveaxis(lax.top_k(jnp.moveaxis(x, dim, -1), shape[dim])[1], -1, dim)
        case "take", (x, index):
            return jnp.take(x, index, dim, mode="clip")
        case "gather", (x, index):
            return jnp.take_along_axis(x, index, dim, mode="clip")
        case "scatter", (x, index, source):
            return jnp.put_along_axis(x, index, source, dim, inplace=False)
        case "put", (x, values, *indices):
            return x.at[tuple(indices)].set(values)
        case "linear", (x, weight):
            return linear(target.platform, x, weight, dtype)
        case "matmul", (x, y):
            return jnp.matmul(x, y, precision=precision(x))
        case "all_reduce", (x,):
            return lax.psum(x, AXIS)
        case "all_gather", (x,):
            return lax.all_gather(x, AXIS, axis=dim, tiled=True)
        case "all_to_all", (x,):
            return lax.all_to_all(x, AXIS, 0, 1, tiled=True)
    raise NotImplementedError(op)
