"""What each operator of the graph means in JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import POINTWISE, Op
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.products import linear, precision
from optimum_tpu.kernels.protocol import Target

AXIS = "model"
_SPELLED_DIFFERENTLY: dict[Op, Callable[..., Array]] = {
    Op.FLOOR_DIVIDE: jnp.floor_divide,
    Op.REMAINDER: jnp.remainder,
    Op.POW: jnp.power,
    Op.MAXIMUM: lax.max,
    Op.MINIMUM: lax.min,
    Op.ROUND: jnp.round,
    Op.SIGMOID: lax.logistic,
    Op.BITWISE_RIGHT_SHIFT: lax.shift_right_arithmetic,
}
_POINTWISE = {op: _SPELLED_DIFFERENTLY.get(op) or getattr(lax, op.value) for op in POINTWISE}
_REDUCTIONS: dict[Op, Callable[..., Array]] = {
    Op.SUM: jnp.sum,
    Op.AMAX: jnp.max,
    Op.AMIN: jnp.min,
    Op.ARGMAX: jnp.argmax,
}


def _expand(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def lower(target: Target, node: Node, *inputs: Any) -> Any:
    op = node.op
    shape = node.shape
    settings = node.settings
    dtype = jax_dtype(node.dtype)
    if op in _POINTWISE:
        return _POINTWISE[op](*(_expand(x, shape) for x in inputs))
    if op in _REDUCTIONS:
        return _REDUCTIONS[op](inputs[0], axis=node.dim, keepdims=True).astype(dtype)
    if op in dispatch.OPERATORS:
        return dispatch.apply(target, node, *inputs)
    match op, inputs:
        case Op.FULL, ():
            return lax.full(shape, settings.value, dtype)
        case Op.CONSTANT, ():
            return jnp.asarray(np.array(settings.values, dtype).reshape(shape))
        case Op.ARANGE, ():
            return lax.iota(dtype, shape[0])
        case Op.CAST, (x,):
            return lax.convert_element_type(x, dtype)
        case Op.WHERE, _:
            return lax.select(*(_expand(x, shape) for x in inputs))
        case Op.RESHAPE, (x,):
            return lax.reshape(x, shape)
        case Op.EXPAND, (x,):
            return _expand(x, shape)
        case Op.PERMUTE, (x,):
            return lax.transpose(x, settings.dims)
        case Op.SLICE, (x,):
            return lax.slice_in_dim(x, settings.start, settings.stop, settings.step, node.dim)
        case Op.CAT, _:
            return lax.concatenate(inputs, node.dim)
        case Op.OVERWRITE, (x, rows):
            return lax.dynamic_update_slice_in_dim(x, rows, 0, 0)
        case Op.CUMSUM, (x,):
            return lax.cumsum(x, node.dim)
        case Op.TOPK, (x,):
            _, indices = lax.top_k(jnp.moveaxis(x, node.dim, -1), shape[node.dim])
            return jnp.moveaxis(indices, -1, node.dim)
        case Op.TAKE, (x, index):
            return jnp.take(x, index, node.dim, mode="clip")
        case Op.GATHER, (x, index):
            return jnp.take_along_axis(x, index, node.dim, mode="clip")
        case Op.SCATTER, (x, index, source):
            return jnp.put_along_axis(x, index, source, node.dim, inplace=False)
        case Op.PUT, (x, values, *places):
            return x.at[tuple(places)].set(values)
        case Op.LINEAR, (x, weight):
            return linear(target.platform, x, weight, dtype)
        case Op.MATMUL, (x, y):
            return jnp.matmul(x, y, precision=precision(x))
        case Op.ALL_REDUCE, (x,):
            return lax.psum(x, AXIS)
        case Op.ALL_GATHER, (x,):
            return lax.all_gather(x, AXIS, axis=node.dim, tiled=True)
        case Op.ALL_TO_ALL, (x,):
            return lax.all_to_all(x, AXIS, 0, 1, tiled=True)
        case Op.OUTPUT, (outputs,):
            return outputs[settings.index]
    raise NotImplementedError(op)
