"""What each operator means, in PyTorch. Loading prepares weights with it on the host, and torch_xla traces it."""

import torch
from torch import Tensor

from optimum_tpu.graph.ir import POINTWISE, REDUCTIONS, Node


def evaluate(node: Node, *inputs: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Covers every operator but kernels, collectives and the leaves that someone else must supply."""
    op, shape, dim = node.op, node.shape, node.attrs.get("dim", 0)
    if op in POINTWISE:
        return getattr(torch, op)(*inputs)
    if op in REDUCTIONS:
        return getattr(torch, op)(inputs[0], dim, keepdim=True).to(node.dtype)
    match op, inputs:
        case "full", ():
            return torch.full(shape, node.attrs["value"], dtype=node.dtype, device=device)
        case "constant", ():
            return torch.tensor(node.attrs["values"], dtype=node.dtype, device=device).reshape(shape)
        case "arange", ():
            return torch.arange(shape[0], dtype=node.dtype, device=device)
        case "cast", (x,):
            return x.to(node.dtype)
        case "where", (condition, x, y):
            return torch.where(condition, x, y)
        case "reshape", (x,):
            return x.reshape(shape)
        case "expand", (x,):
            return x.expand(shape)
        case "permute", (x,):
            return x.permute(node.attrs["dims"])
        case "slice", (x,):
            return x[(slice(None),) * dim + (slice(node.attrs["start"], node.attrs["stop"], node.attrs["step"]),)]
        case "cat", _:
            return torch.cat(inputs, dim)
        case "overwrite", (x, rows):
            return x.slice_scatter(rows, 0, 0, len(rows))
        case "cumsum", (x,):
            return x.cumsum(dim, dtype=node.dtype)
        case "topk", (x,):
            return x.topk(shape[dim], dim).indices.to(node.dtype)
        case "take", (x, index):
            return x.index_select(dim, index.reshape(-1)).reshape(shape)
        case "gather", (x, index):
            return x.gather(dim, index.long())
        case "scatter", (x, index, source):
            return x.scatter(dim, index.long(), source)
        case "put", (x, values, *indices):
            return x.index_put(tuple(indices), values)
        case "linear", (x, weight):
            return x.to(node.dtype) @ weight.to(node.dtype).T
        case "matmul", (x, y):
            return x @ y
    raise NotImplementedError(op)
