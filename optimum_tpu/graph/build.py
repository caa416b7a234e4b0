"""Constructors that work out a node's type, and return their argument where there is nothing to do."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import torch

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.formats import Format
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.mixing import MixingLayer
from optimum_tpu.graph.ops import BITWISE, COMPARISONS, Op
from optimum_tpu.graph.quantized import Dequantize
from optimum_tpu.graph.settings import Along, Constant, DeviceTable, Full, Input, Output, Permutation, Slice
from optimum_tpu.graph.state import Stateful
from optimum_tpu.graph.tensors import TensorType


def placeholder(
    name: str, shape: Sequence[int], dtype: torch.dtype, per_device: bool = False, token_dim: int | None = None
) -> Node:
    return Node(Op.INPUT, (), TensorType(tuple(shape), dtype, token_dim), Input(name, per_device))


def full(type: TensorType, value: float, per_device: bool = False) -> Node:
    return Node(Op.FULL, (), type, Full(value, per_device))


def scalar(value: float, dtype: torch.dtype) -> Node:
    return full(TensorType((), dtype), value)


def indices(values: Sequence[int]) -> Node:
    return Node(Op.CONSTANT, (), TensorType((len(values),), torch.int32), Constant(tuple(values)))


def arange(size: int) -> Node:
    return Node(Op.ARANGE, (), TensorType((size,), torch.int32))


def table(values: np.ndarray) -> Node:
    """Gives each device its own row of values `[devices, ...]`."""
    return Node(Op.TABLE, (), TensorType(values.shape[1:], torch.int32), DeviceTable(values))


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.op is Op.FULL and dtype.is_floating_point and x.dtype.itemsize >= 4:
        return x.replacing(x.type.to(dtype))
    return x if x.dtype == dtype else Node(Op.CAST, (x,), x.type.to(dtype))


def pointwise(op: Op, *operands: Node | float, dtype: torch.dtype | None = None) -> Node:
    """Applies one of `POINTWISE`. The result has `dtype`, by default that of the first node.

    As in PyTorch, 16-bit floats are computed in float32.
    """
    dtypes = [x.dtype for x in operands if isinstance(x, Node)]
    result_dtype = torch.bool if op in COMPARISONS else dtype or dtypes[0]
    has_floats = any(isinstance(x, float) for x in operands) or any(x.is_floating_point for x in dtypes)
    if has_floats or result_dtype.is_floating_point:
        working_dtype = torch.float32
    elif op in BITWISE and result_dtype == torch.bool:
        working_dtype = torch.bool
    else:
        working_dtype = torch.int32
    inputs = [_as_node(x, working_dtype) for x in operands]
    return cast(_broadcast(op, inputs, torch.bool if op in COMPARISONS else working_dtype), result_dtype)


def where(condition: Node, x: Node | float, y: Node | float, dtype: torch.dtype) -> Node:
    return _broadcast(Op.WHERE, (condition, _as_node(x, dtype), _as_node(y, dtype)), dtype)


def _as_node(x: Node | float, dtype: torch.dtype) -> Node:
    return cast(x, dtype) if isinstance(x, Node) else scalar(x, dtype)


def _broadcast(op: Op, inputs: Sequence[Node], dtype: torch.dtype) -> Node:
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    token_dims = (x.token_dim + len(shape) - x.ndim for x in inputs if x.token_dim is not None)
    return Node(op, tuple(inputs), TensorType(shape, dtype, next(token_dims, None)))


def reshape(x: Node, shape: Sequence[int], token_dim: int | None = None) -> Node:
    if x.op is Op.RESHAPE:
        x = x.input("x")
    type = TensorType(tuple(shape), x.dtype, token_dim)
    return x if type == x.type else Node(Op.RESHAPE, (x,), type)


def unsqueeze(x: Node, dim: int) -> Node:
    dim %= x.ndim + 1
    token_dim = x.token_dim
    if token_dim is not None and token_dim >= dim:
        token_dim += 1
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]), token_dim)


def expand(x: Node, shape: Sequence[int], token_dim: int | None = None) -> Node:
    type = TensorType(tuple(shape), x.dtype, token_dim)
    return x if type == x.type else Node(Op.EXPAND, (x,), type)


def permute(x: Node, dims: Sequence[int]) -> Node:
    dims = tuple(dim % x.ndim for dim in dims)
    if x.op is Op.PERMUTE:
        return permute(x.input("x"), [x.settings.dims[dim] for dim in dims])
    if dims == tuple(range(x.ndim)):
        return x
    shape = tuple(x.shape[dim] for dim in dims)
    token_dim = None if x.token_dim is None else dims.index(x.token_dim)
    return Node(Op.PERMUTE, (x,), TensorType(shape, x.dtype, token_dim), Permutation(dims))


def swap(x: Node, first: int, second: int) -> Node:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def narrow(x: Node, dim: int, start: int, stop: int, step: int = 1) -> Node:
    size = len(range(start, stop, step))
    if size == x.shape[dim]:
        return x
    return Node(Op.SLICE, (x,), x.type.resized(dim, size), Slice(dim % x.ndim, start, stop, step))


def split(x: Node, dim: int, sizes: Sequence[int]) -> list[Node]:
    return [narrow(x, dim, start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]


def cat(parts: Sequence[Node], dim: int) -> Node:
    parts = [x for x in parts if prod(x.shape)]
    first = parts[0]
    if len(parts) == 1:
        return first
    size = sum(x.shape[dim] for x in parts)
    return Node(Op.CAT, tuple(parts), first.type.resized(dim, size), Along(dim % first.ndim))


def pad(x: Node, dim: int, size: int) -> Node:
    """Adds zeros at the end of a dimension, until it has this size."""
    return cat([x, full(x.type.resized(dim, size - x.shape[dim]), 0)], dim)


def overwrite(x: Node, rows: Node) -> Node:
    return Node(Op.OVERWRITE, (x, rows), x.type)


def put(x: Node, rows: Node, index: Node) -> Node:
    return Node(Op.PUT, (x, rows, index), x.type)


def reduce(op: Op, x: Node, dim: int) -> Node:
    dtype = torch.int32 if op is Op.ARGMAX else x.dtype
    return Node(op, (x,), x.type.resized(dim, 1).to(dtype), Along(dim % x.ndim))


def take(x: Node, dim: int, index: Node) -> Node:
    dim %= x.ndim
    if index.token_dim is not None:
        token_dim = dim + index.token_dim
    elif x.token_dim is None or x.token_dim == dim:
        token_dim = None
    elif x.token_dim > dim:
        token_dim = x.token_dim + index.ndim - 1
    else:
        token_dim = x.token_dim
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    return Node(Op.TAKE, (x, index), TensorType(shape, x.dtype, token_dim), Along(dim))


def gather(x: Node, dim: int, index: Node) -> Node:
    return Node(Op.GATHER, (x, index), index.type.to(x.dtype), Along(dim))


def dequantize(format: Format, parts: Sequence[Node], dtype: torch.dtype) -> Node:
    """Returns the matrix that has these parts, in the order of the format's `part_names`."""
    return Node(Op.DEQUANTIZE, tuple(parts), parts[0].type.to(dtype), Dequantize(format))


def linear(x: Node, weight: Node) -> Node:
    return Node(Op.LINEAR, (x, weight), x.type.resized(-1, weight.shape[0]))


def all_reduce(x: Node, devices: int) -> Node:
    return x if devices == 1 else Node(Op.ALL_REDUCE, (x,), x.type)


def all_gather(x: Node, dim: int, devices: int) -> Node:
    if devices == 1:
        return x
    return Node(Op.ALL_GATHER, (x,), x.type.resized(dim, x.shape[dim] * devices), Along(dim % x.ndim))


def mix_with_state(
    layer: MixingLayer, inputs: Sequence[Node], type: TensorType, state: Sequence[Node], batch: Batch
) -> tuple[Node, tuple[Node, ...]]:
    """Returns the layer's result, which has `type`, and its state after the step."""
    outputs = Node(Op.MIX_WITH_STATE, (*inputs, *state, *batch), type, Stateful(layer, len(state)))
    result = Node(Op.OUTPUT, (outputs,), type, Output(0, any(x.per_device for x in inputs)))
    new_state = (Node(Op.OUTPUT, (outputs,), x.type, Output(i, x.per_device)) for i, x in enumerate(state, 1))
    return result, tuple(new_state)
