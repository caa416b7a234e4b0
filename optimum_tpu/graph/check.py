"""Checks that each node's type follows from its inputs', so that a faulty pass is named before a compiler sees it."""

from math import prod

import torch

from optimum_tpu.graph.ir import Graph, MalformedGraphError, Node
from optimum_tpu.graph.ops import COMPARISONS, POINTWISE, REDUCTIONS, SEVERAL_OUTPUTS, Op


def checked(graph: Graph, made_by: str) -> Graph:
    """Returns the graph, or raises MalformedGraphError with the name of the pass that made it."""
    for node in graph.body:
        if problem := _problem(node):
            raise MalformedGraphError(f"after {made_by}, `{node}` of {list(node.inputs)} {problem}")
    kept = len(graph.outputs) - len(graph.donated)
    for old, new in zip(graph.donated, graph.outputs[kept:], strict=True):
        if old.type != new.type:
            raise MalformedGraphError(f"after {made_by}, `{new}` cannot take the memory of `{old}`")
    return graph


def _problem(node: Node) -> str | None:
    if any((x.op in SEVERAL_OUTPUTS) != (node.op is Op.OUTPUT) for x in node.inputs):
        return "must read several outputs through Op.OUTPUT, and nothing else through it"
    if not _shapes_agree(node):
        return "has the wrong shape"
    if not _dtypes_agree(node):
        return "has the wrong number format"
    return None


def _shapes_agree(node: Node) -> bool:
    op = node.op
    if op in POINTWISE or op in (Op.WHERE, Op.EXPAND):
        return all(_broadcasts(x.shape, node.shape) for x in node.inputs)
    if op in REDUCTIONS:
        return node.shape == node.input("x").type.resized(node.dim, 1).shape
    match op, node.inputs:
        case Op.CAST | Op.CUMSUM | Op.ALL_REDUCE | Op.SCATTER | Op.PUT | Op.OVERWRITE, (x, *_):
            return node.shape == x.shape
        case Op.RESHAPE | Op.ALL_TO_ALL, (x,):
            return prod(node.shape) == prod(x.shape)
        case Op.PERMUTE, (x,):
            return node.shape == tuple(x.shape[dim] for dim in node.settings.dims)
        case Op.SLICE, (x,):
            taken = range(x.shape[node.dim])[node.settings.start : node.settings.stop : node.settings.step]
            return node.shape == x.type.resized(node.dim, len(taken)).shape
        case Op.CAT, parts:
            total = sum(x.shape[node.dim] for x in parts)
            return all(node.shape == x.type.resized(node.dim, total).shape for x in parts)
        case Op.TAKE, (x, index):
            return node.shape == (*x.shape[: node.dim], *index.shape, *x.shape[node.dim + 1 :])
        case Op.GATHER, (_, index):
            return node.shape == index.shape
        case Op.LINEAR, (x, weight):
            return node.shape[:-1] == x.shape[:-1] and weight.shape == (node.shape[-1], x.shape[-1])
        case Op.MATMUL, (x, y):
            return x.shape[-1] == y.shape[-2] and node.shape == (*x.shape[:-1], y.shape[-1])
        case Op.GROUPED_LINEAR, (x, weight, _):
            return weight.shape == (node.settings.count, x.shape[1], node.shape[1])
        case Op.QUANTIZED_LINEAR, (x, *_):
            layer = node.settings
            arrays_agree = all(node.input(name).type == type for name, type in layer.array_types.items())
            return arrays_agree and x.shape[-1] == layer.inputs and node.shape == (*x.shape[:-1], layer.outputs)
    return True


def _broadcasts(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    aligned = zip(reversed(source), reversed(target))
    return len(source) <= len(target) and all(size in (1, wanted) for size, wanted in aligned)


def _dtypes_agree(node: Node) -> bool:
    op = node.op
    dtypes = [x.dtype for x in node.inputs]
    if op in COMPARISONS:
        return node.dtype == torch.bool and len(set(dtypes)) == 1
    if op is Op.WHERE:
        return dtypes == [torch.bool, node.dtype, node.dtype]
    if op in POINTWISE or op is Op.CAT:
        return set(dtypes) == {node.dtype}
    if op in (Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.SLICE, Op.TAKE, Op.GATHER, Op.ALL_REDUCE, Op.ALL_GATHER):
        return dtypes[0] == node.dtype
    return True
