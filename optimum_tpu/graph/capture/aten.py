"""Translates ATen operators into nodes. Rarer operators reach this table through PyTorch's decompositions.

A rule takes `out`, the type of the result, and then the operator's own arguments. Where one of those is the number of
tokens, it is None.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import POINTWISE, REDUCTIONS, Op
from optimum_tpu.graph.settings import Along
from optimum_tpu.graph.tensors import TensorType

Rule = Callable[..., Any]
Operand = Node | float
RULES: dict[str, Rule] = {}  # by the operator's name


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _fit(out: TensorType, x: Node) -> Node:
    """Casts and reshapes `x` to the type `out`."""
    return b.reshape(b.cast(x, out.dtype), out.shape, out.token_dim)


# Elementwise operators.


def _pointwise(op: Op, out: TensorType, *operands: Operand) -> Node:
    return b.pointwise(op, *operands, dtype=out.dtype)


def _scaled(op: Op, out: TensorType, x: Operand, y: Operand, alpha: float = 1) -> Node:
    if alpha != 1:
        y = b.pointwise(Op.MUL, y, alpha, dtype=out.dtype)
    return b.pointwise(op, x, y, dtype=out.dtype)


def _logical(op: Op, out: TensorType, *operands: Node) -> Node:
    return b.pointwise(op, *(b.cast(x, torch.bool) for x in operands))


RULES.update({op.value: partial(_pointwise, op) for op in POINTWISE})
RULES["add"] = partial(_scaled, Op.ADD)
RULES["sub"] = partial(_scaled, Op.SUB)
RULES["logical_and"] = partial(_logical, Op.BITWISE_AND)
RULES["logical_or"] = partial(_logical, Op.BITWISE_OR)
RULES["logical_xor"] = partial(_logical, Op.BITWISE_XOR)
RULES["logical_not"] = partial(_logical, Op.BITWISE_NOT)
RULES["reciprocal"] = lambda out, x: b.pointwise(Op.DIV, 1.0, x, dtype=out.dtype)
RULES["relu"] = lambda out, x: b.pointwise(Op.MAXIMUM, x, 0)
RULES["isnan"] = lambda out, x: b.pointwise(Op.NE, x, x)
RULES["isinf"] = lambda out, x: b.pointwise(Op.EQ, b.pointwise(Op.ABS, x), math.inf)
RULES["where"] = lambda out, condition, x, y: b.where(condition, x, y, out.dtype)
RULES["masked_fill"] = lambda out, x, condition, value: b.where(condition, value, x, out.dtype)


@rule("alias", "clone", "detach", "lift_fresh_copy", "_to_copy")
def _convert(out: TensorType, x: Node, **_: Any) -> Node:
    return b.cast(x, out.dtype)


@rule("silu")
def _silu(out: TensorType, x: Node) -> Node:
    x = b.cast(x, torch.float32)
    return b.pointwise(Op.MUL, x, b.pointwise(Op.SIGMOID, x), dtype=out.dtype)


@rule("div")
def _div(out: TensorType, x: Node, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        raise UnsupportedError("divides with truncation")
    return b.pointwise(Op.FLOOR_DIVIDE if rounding_mode else Op.DIV, x, y, dtype=out.dtype)


@rule("pow")
def _pow(out: TensorType, x: Operand, exponent: Operand) -> Node:
    if not isinstance(x, Node) or exponent not in (2, 3):
        return b.pointwise(Op.POW, x, exponent, dtype=out.dtype)
    square = b.pointwise(Op.MUL, x, x, dtype=torch.float32 if out.dtype.is_floating_point else out.dtype)
    return b.cast(square, out.dtype) if exponent == 2 else b.pointwise(Op.MUL, square, x, dtype=out.dtype)


@rule("clamp")
def _clamp(out: TensorType, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if min is not None:
        x = b.pointwise(Op.MAXIMUM, x, min, dtype=out.dtype)
    if max is not None:
        x = b.pointwise(Op.MINIMUM, x, max, dtype=out.dtype)
    return x


# New tensors.


@rule("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "empty_strided", "empty_permuted")
def _zeros(out: TensorType, *_: Any, **__: Any) -> Node:
    return b.full(out, 0)


@rule("ones", "ones_like", "new_ones")
def _ones(out: TensorType, *_: Any, **__: Any) -> Node:
    return b.full(out, 1)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def _full(out: TensorType, *arguments: Any, **_: Any) -> Node:
    value = arguments[-1]
    if value is None:
        raise UnsupportedError("computes with the number of tokens")
    if isinstance(value, Node):
        return _expand(out, value)
    is_truncated = isinstance(value, float) and out.dtype != torch.bool and not out.dtype.is_floating_point
    return b.full(out, int(value) if is_truncated else value)


@rule("arange")
def _arange(out: TensorType, *bounds: Any, **_: Any) -> Node:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    if start is None or step is None:
        raise UnsupportedError("computes with the number of tokens")
    x = Node(Op.ARANGE, (), out.to(torch.int32))
    if step != 1:
        x = b.pointwise(Op.MUL, x, step, dtype=out.dtype)
    if start != 0:
        x = b.pointwise(Op.ADD, x, start, dtype=out.dtype)
    return b.cast(x, out.dtype)


# Shapes.


@rule("expand")
def _expand(out: TensorType, x: Node, *_: Any, **__: Any) -> Node:
    return b.expand(b.cast(x, out.dtype), out.shape, out.token_dim)


RULES["copy"] = lambda out, x, source, *_: _expand(out, source)
RULES["permute"] = lambda out, x, dims: b.permute(x, dims)


@rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def _view(out: TensorType, x: Node, *arguments: Any) -> Node:
    if any(isinstance(argument, torch.dtype) for argument in arguments):
        raise UnsupportedError("reinterprets a tensor's bits")
    return _fit(out, x)


@rule("transpose", "t")
def _transpose(out: TensorType, x: Node, first: int = 0, second: int = -1) -> Node:
    return b.swap(x, first, second)


@rule("slice")
def _slice(
    out: TensorType, x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    if out.is_shaped_like(x.type):
        return x
    if dim % x.ndim in (x.token_dim, out.token_dim):
        raise UnsupportedError("slices by the number of tokens")
    return b.narrow(x, dim, *slice(start, end, step).indices(x.shape[dim]))


@rule("select")
def _select(out: TensorType, x: Node, dim: int, index: int) -> Node:
    if dim % x.ndim == x.token_dim:
        raise UnsupportedError("picks out one token")
    index %= x.shape[dim]
    return _fit(out, b.narrow(x, dim, index, index + 1))


@rule("split", "split_with_sizes")
def _split(outs: Sequence[TensorType], x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    parts = []
    start = 0
    for out in outs:
        parts.append(_slice(out, x, dim, start, start + out.shape[dim]))
        start += out.shape[dim]
    return parts


@rule("cat")
def _cat(out: TensorType, parts: Sequence[Node], dim: int = 0) -> Node:
    return b.cat([b.cast(x, out.dtype) for x in parts], dim)


@rule("constant_pad_nd")
def _pad(out: TensorType, x: Node, widths: Sequence[int], value: float = 0) -> Node:
    if min(widths, default=0) < 0:
        raise UnsupportedError("crops by negative padding")
    for dim, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        left = b.full(x.type.resized(dim, before), value)
        right = b.full(x.type.resized(dim, after), value)
        x = b.cat([left, x, right], dim)
    return x


@rule("slice_scatter")
def _slice_scatter(
    out: TensorType,
    x: Node,
    source: Node,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Node:
    source = b.cast(source, out.dtype)
    if source.type.is_shaped_like(x.type):
        return source
    if dim % x.ndim == x.token_dim:
        raise UnsupportedError("writes to some of the tokens")
    size = x.shape[dim]
    start, stop, step = slice(start, end, step).indices(size)
    if step == 1:
        return b.cat([b.narrow(x, dim, 0, start), source, b.narrow(x, dim, stop, size)], dim)
    written = {position: size + i for i, position in enumerate(range(start, stop, step))}
    return b.take(b.cat([x, source], dim), dim, b.indices([written.get(i, i) for i in range(size)]))


@rule("select_scatter")
def _select_scatter(out: TensorType, x: Node, source: Node, dim: int, index: int) -> Node:
    index %= x.shape[dim]
    return _slice_scatter(out, x, b.unsqueeze(source, dim), dim, index, index + 1)


# Indices.

RULES["embedding"] = lambda out, weight, ids, *_: b.take(weight, 0, ids)
RULES["index_select"] = lambda out, x, dim, index: _fit(out, b.take(x, dim, index))
RULES["gather"] = lambda out, x, dim, index, **_: Node(Op.GATHER, (x, index), out, Along(dim % x.ndim))


@rule("index", "_unsafe_index")
def _index(out: TensorType, x: Node, indices: Sequence[Node | None]) -> Node:
    (dim, index), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if others or index.dtype == torch.bool:
        raise UnsupportedError("indexes with a mask or with several tensors")
    return b.take(x, dim, b.pointwise(Op.REMAINDER, index, x.shape[dim]))  # a negative index counts from the end


@rule("scatter")
def _scatter(out: TensorType, x: Node, dim: int, index: Node, source: Operand) -> Node:
    if not isinstance(source, Node):
        source = b.full(index.type.to(x.dtype), source)
    return Node(Op.SCATTER, (x, index, source), out, Along(dim % x.ndim))


@rule("index_put")
def _index_put(
    out: TensorType, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    if accumulate:
        raise UnsupportedError("accumulates by index")
    match indices:
        case [Node(dtype=torch.bool) as mask] if mask.ndim == x.ndim and values.ndim == 0:
            return b.where(mask, values, x, out.dtype)
    integers = [index for index in indices if index is not None and index.dtype != torch.bool]
    if len(integers) < len(indices):
        raise UnsupportedError("writes through a mask")
    return Node(Op.PUT, (x, values, *integers), out)


# Along a dimension.

Dims = Sequence[int] | int | None


def _dims(x: Node, dim: Dims) -> Sequence[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    if any(d % x.ndim == x.token_dim for d in dims):
        raise UnsupportedError("reduces over the tokens")
    return dims


def _reduced(op: Op, x: Node, dims: Sequence[int]) -> Node:
    if op is Op.ARGMAX and len(dims) > 1:
        raise UnsupportedError("takes an argmax over several dimensions")
    x = b.cast(x, torch.float32 if x.dtype.is_floating_point else torch.int32)
    for dim in dims:
        x = b.reduce(op, x, dim)
    return x


def _reduction(op: Op, out: TensorType, x: Node, dim: Dims = None, *_: Any, **__: Any) -> Node:
    if op is Op.SUM and x.dtype.is_floating_point and not out.dtype.is_floating_point:
        x = b.cast(x, out.dtype)  # PyTorch truncates the terms, not their sum
    return _fit(out, _reduced(op, x, _dims(x, dim)))


RULES.update({op.value: partial(_reduction, op) for op in REDUCTIONS})
RULES["any"] = lambda out, x, *rest, **_: _reduction(Op.AMAX, out, b.cast(x, torch.bool), *rest)
RULES["cumsum"] = lambda out, x, dim, **_: Node(Op.CUMSUM, (b.cast(x, out.dtype),), out, Along(dim % x.ndim))


@rule("mean")
def _mean(out: TensorType, x: Node, dim: Dims = None, *_: Any, **__: Any) -> Node:
    dims = _dims(x, dim)
    total = _reduced(Op.SUM, b.cast(x, torch.float32), dims)
    return _fit(out, b.pointwise(Op.DIV, total, float(math.prod(x.shape[d] for d in dims))))


@rule("max")
def _max(out: Any, x: Node, dim: int | None = None, *_: Any) -> Node | list[Node]:
    if dim is None:
        return _reduction(Op.AMAX, out, x)
    values, indices = out
    return [_reduction(Op.AMAX, values, x, dim), _reduction(Op.ARGMAX, indices, x, dim)]


@rule("topk")
def _topk(outs: Sequence[TensorType], x: Node, k: int, dim: int = -1, largest: bool = True, *_: Any) -> list[Node]:
    values_type, indices_type = outs
    along = Along(dim % x.ndim)
    indices = Node(Op.TOPK, (x if largest else b.pointwise(Op.NEG, x),), indices_type, along)
    return [Node(Op.GATHER, (x, indices), values_type, along), indices]


# Products.


@rule("bmm")
def _matmul(out: TensorType, x: Node, y: Node) -> Node:
    return Node(Op.MATMUL, (x, y), out)


@rule("mm")
def _mm(out: TensorType, x: Node, y: Node) -> Node:
    return _matmul(out, x, y) if y.dynamic else b.linear(x, b.permute(y, (1, 0)))


@rule("addmm")
def _addmm(out: TensorType, bias: Node, x: Node, y: Node) -> Node:
    return b.pointwise(Op.ADD, _mm(out, x, y), bias)
