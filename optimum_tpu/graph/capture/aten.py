"""Translates ATen operators into nodes. Rarer operators reach this table through PyTorch's decompositions.

A rule takes `out`, a blank node with the result's shape and type, and then the operator's own arguments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import POINTWISE, Node

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _node(out: Node, op: str, *inputs: Node, **attrs: Any) -> Node:
    return replace(out, op=op, inputs=inputs, attrs=attrs)


def _fit(out: Node, x: Node) -> Node:
    return b.reshape(b.cast(x, out.dtype), out.shape, out.token_dim)


def _pointwise(op: str) -> Rule:
    return lambda out, *operands: b.pointwise(op, *operands, dtype=out.dtype)


RULES.update({op: _pointwise(op) for op in POINTWISE})
for _kind in ("and", "or", "xor", "not"):
    RULES[f"logical_{_kind}"] = lambda out, *xs, op=f"bitwise_{_kind}": b.pointwise(
        op, *(b.cast(x, torch.bool) for x in xs)
    )
for _op in ("add", "sub"):
    RULES[_op] = lambda out, x, y, alpha=1, op=_op: b.pointwise(
        op, x, y if alpha == 1 else b.pointwise("mul", y, alpha, dtype=out.dtype), dtype=out.dtype
    )
RULES["reciprocal"] = lambda out, x: b.pointwise("div", 1.0, x, dtype=out.dtype)
RULES["relu"] = lambda out, x: b.pointwise("maximum", x, 0)
RULES["isnan"] = lambda out, x: b.pointwise("ne", x, x)
RULES["isinf"] = lambda out, x: b.pointwise("eq", b.pointwise("abs", x), math.inf)
RULES["where"] = lambda out, condition, x, y: b.where(condition, x, y, out.dtype)
RULES["masked_fill"] = lambda out, x, condition, value: b.where(condition, value, x, out.dtype)
RULES["permute"] = lambda out, x, dims: b.permute(x, dims)
RULES["expand"] = lambda out, x, *_, **__: b.expand(x, out.shape, out.token_dim)
RULES["copy"] = lambda out, x, source, *_: b.expand(b.cast(source, out.dtype), out.shape, out.token_dim)
RULES["embedding"] = lambda out, weight, ids, *_: b.take(weight, 0, ids)
RULES["index_select"] = lambda out, x, dim, index: _fit(out, b.take(x, dim, index))
RULES["gather"] = lambda out, x, dim, index, **_: _node(out, "gather", x, index, dim=dim % x.ndim)
RULES["linear"] = lambda out, x, weight: b.linear(x, weight)
RULES["bmm"] = lambda out, x, y: _node(out, "matmul", x, y)
RULES["all_gather"] = lambda out, x, dim, devices: b.all_gather(x, dim, devices)
RULES["all_to_all"] = lambda out, x, devices: x if devices == 1 else _node(out, "all_to_all", x)


@rule("alias", "clone", "detach", "lift_fresh_copy", "_to_copy")
def _convert(out: Node, x: Node, **_: Any) -> Node:
    return b.cast(x, out.dtype)


@rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def _view(out: Node, x: Node, *arguments: Any) -> Node:
    if any(isinstance(argument, torch.dtype) for argument in arguments):
        raise UnsupportedError("reinterprets a tensor's bits")
    return _fit(out, x)


@rule("transpose", "t")
def _transpose(out: Node, x: Node, first: int = 0, second: int = -1) -> Node:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return b.permute(x, dims)


@rule("silu")
def _silu(out: Node, x: Node) -> Node:
    x = b.cast(x, torch.float32)
    return b.pointwise("mul", x, b.pointwise("sigmoid", x), dtype=out.dtype)


@rule("div")
def _div(out: Node, x: Node, y: Node | float, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        raise UnsupportedError("divides with truncation")
    return b.pointwise("floor_divide" if rounding_mode else "div", x, y, dtype=out.dtype)


@rule("pow")
def _pow(out: Node, x: Node | float, exponent: Node | float) -> Node:
    if not isinstance(x, Node) or exponent not in (2, 3):
        return b.pointwise("pow", x, exponent, dtype=out.dtype)
    square = b.pointwise("mul", x, x, dtype=torch.float32 if out.dtype.is_floating_point else out.dtype)
    return b.cast(square, out.dtype) if exponent == 2 else b.pointwise("mul", square, x, dtype=out.dtype)


@rule("clamp")
def _clamp(out: Node, x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    x = x if min is None else b.pointwise("maximum", x, min, dtype=out.dtype)
    return x if max is None else b.pointwise("minimum", x, max, dtype=out.dtype)


for _name, _value in (("empty", 0), ("zeros", 0), ("ones", 1)):
    for _form in (_name, f"{_name}_like", f"new_{_name}"):
        RULES[_form] = lambda out, *_, value=_value, **__: _node(out, "full", value=value)
RULES["empty_strided"] = RULES["empty_permuted"] = RULES["empty"]


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def _full(out: Node, *arguments: Any, **_: Any) -> Node:
    value = arguments[-1]
    return RULES["copy"](out, out, value) if isinstance(value, Node) else _node(out, "full", value=value)


@rule("arange")
def _arange(out: Node, *bounds: Any, **_: Any) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    count = replace(out, op="arange", dtype=torch.int32)
    count = count if step == 1 else b.pointwise("mul", count, step, dtype=out.dtype)
    return b.cast(count, out.dtype) if start == 0 else b.pointwise("add", count, start, dtype=out.dtype)


@rule("slice")
def _slice(out: Node, x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    if (out.shape, out.token_dim) == (x.shape, x.token_dim):
        return x
    if dim % x.ndim in (x.token_dim, out.token_dim):
        raise UnsupportedError("slices by the number of tokens")
    return b.narrow(x, dim, *slice(start, end, step).indices(x.shape[dim]))


@rule("select")
def _select(out: Node, x: Node, dim: int, index: int) -> Node:
    if dim % x.ndim == x.token_dim:
        raise UnsupportedError("picks out one token")
    return _fit(out, b.narrow(x, dim, index % x.shape[dim], index % x.shape[dim] + 1))


@rule("split", "split_with_sizes")
def _split(out: Sequence[Node], x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    parts, start = [], 0
    for part in out:
        parts.append(_slice(part, x, dim, start, start + part.shape[dim]))
        start += part.shape[dim]
    return parts


@rule("cat")
def _cat(out: Node, parts: Sequence[Node], dim: int = 0) -> Node:
    return b.cat([b.cast(x, out.dtype) for x in parts], dim)


@rule("constant_pad_nd")
def _pad(out: Node, x: Node, widths: Sequence[int], value: float = 0) -> Node:
    for dim, before, after in zip(range(x.ndim - 1, -1, -1), widths[::2], widths[1::2]):
        if min(before, after) < 0:
            raise UnsupportedError("crops by negative padding")
        left, right = (b.like(x, "full", shape=x.resized(dim, size), value=value) for size in (before, after))
        x = b.cat([left, x, right], dim)
    return x


@rule("slice_scatter")
def _slice_scatter(
    out: Node, x: Node, source: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    if (source.shape, source.token_dim) == (x.shape, x.token_dim):
        return b.cast(source, out.dtype)
    if dim % x.ndim == x.token_dim:
        raise UnsupportedError("writes to some of the tokens")
    size = x.shape[dim]
    start, stop, step = slice(start, end, step).indices(size)
    source = b.cast(source, out.dtype)
    if step == 1:
        return b.cat([b.narrow(x, dim, 0, start), source, b.narrow(x, dim, stop, size)], dim)
    written = {position: size + i for i, position in enumerate(range(start, stop, step))}
    order = Node("constant", (), (size,), torch.int32, None, {"values": tuple(written.get(i, i) for i in range(size))})
    return b.take(b.cat([x, source], dim), dim, order)


@rule("select_scatter")
def _select_scatter(out: Node, x: Node, source: Node, dim: int, index: int) -> Node:
    index %= x.shape[dim]
    return _slice_scatter(out, x, b.unsqueeze(source, dim), dim, index, index + 1)


@rule("index", "_unsafe_index")
def _index(out: Node, x: Node, indices: Sequence[Node | None]) -> Node:
    (dim, index), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if others or index.dtype == torch.bool:
        raise UnsupportedError("indexes with a mask or with several tensors")
    return b.take(x, dim, b.pointwise("remainder", index, x.shape[dim]))  # a negative index counts from the end


@rule("scatter")
def _scatter(out: Node, x: Node, dim: int, index: Node, source: Node | float) -> Node:
    source = source if isinstance(source, Node) else b.like(index, "full", dtype=x.dtype, value=source)
    return _node(out, "scatter", x, index, source, dim=dim % x.ndim)


@rule("index_put")
def _index_put(out: Node, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    first = indices[0]
    if (
        not accumulate
        and len(indices) == 1
        and first
        and first.dtype == torch.bool
        and first.ndim == x.ndim
        and not values.ndim
    ):
        return b.where(first, values, x, out.dtype)
    if accumulate or any(index is None or index.dtype == torch.bool for index in indices):
        raise UnsupportedError("writes through a mask, or accumulates by index")
    return _node(out, "put", x, values, *(index for index in indices if index))


def _reduction(op: str) -> Rule:
    def convert(out: Node, x: Node, dim: Sequence[int] | int | None = None, *_: Any, **__: Any) -> Node:
        dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
        if any(d % x.ndim == x.token_dim for d in dims):
            raise UnsupportedError("reduces over the tokens")
        if op == "argmax" and len(dims) > 1:
            raise UnsupportedError("takes an argmax over several dimensions")
        y = b.cast(x, torch.float32 if x.dtype.is_floating_point or op == "mean" else torch.int32)
        for d in dims:
            y = b.reduce("sum" if op == "mean" else op, y, d)
        return _fit(out, b.pointwise("div", y, float(math.prod(x.shape[d] for d in dims))) if op == "mean" else y)

    return convert


RULES.update({op: _reduction(op) for op in ("sum", "mean", "amax", "amin", "argmax")})
RULES["any"] = lambda out, x, *rest, **_: RULES["amax"](out, b.cast(x, torch.bool), *rest)


@rule("max")
def _max(out: Any, x: Node, *rest: Any) -> Any:
    return RULES["amax"](out, x) if not rest else [RULES["amax"](out[0], x, *rest), RULES["argmax"](out[1], x, *rest)]


@rule("cumsum")
def _cumsum(out: Node, x: Node, dim: int, **_: Any) -> Node:
    return _node(out, "cumsum", b.cast(x, out.dtype), dim=dim % x.ndim)


@rule("topk")
def _topk(out: Sequence[Node], x: Node, k: int, dim: int = -1, largest: bool = True, *_: Any) -> list[Node]:
    indices = _node(out[1], "topk", x if largest else b.pointwise("neg", x), dim=dim % x.ndim)
    return [_node(out[0], "gather", x, indices, dim=dim % x.ndim), indices]


@rule("mm")
def _mm(out: Node, x: Node, y: Node) -> Node:
    return _node(out, "matmul", x, y) if y.dynamic else b.linear(x, b.permute(y, (1, 0)))


@rule("addmm")
def _addmm(out: Node, bias: Node, x: Node, y: Node) -> Node:
    return b.pointwise("add", _mm(out, x, y), bias)


@rule("attention")
def _attention(out: Node, q: Node, k: Node, v: Node, sinks: Any, mask: Node, scale: float, softcap: Any) -> Node:
    if problem := mask.attrs["problem"] if mask.op == "mask" else "a mask of the model's own making":
        raise UnsupportedError(f"attends with {problem}")
    inputs = (q, b.cast(k, q.dtype), b.cast(v, q.dtype), *([b.cast(sinks, torch.float32)] if sinks else []))
    pattern = {name: mask.attrs[name] for name in ("window", "chunk")}
    return _node(out, "attention", *inputs, scale=scale, softcap=softcap, **pattern)


@rule("dispatch")
def _dispatch(out: Node, x: Node, ids: Node, experts: int, width: int) -> Node:
    return _node(out, "dispatch", x, ids, experts=experts, width=width)


@rule("grouped_linear")
def _grouped_linear(out: Node, rows: Node, weight: Node, ids: Node, experts: int, width: int, down: bool) -> Node:
    return _node(out, "grouped_linear", rows, b.cast(weight, rows.dtype), ids, experts=experts, width=width, down=down)


@rule("combine")
def _combine(out: Node, rows: Node, gates: Node, ids: Node, experts: int, width: int) -> Node:
    return _node(out, "combine", rows, gates, ids, experts=experts, width=width)
