"""What each operator means, in PyTorch. Loading prepares weights with it on the host, and torch_xla traces it."""

import torch
from torch import Tensor

from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import POINTWISE, REDUCTIONS, Op


def evaluate(node: Node, *inputs: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Computes any operator but kernels, collectives and the leaves that someone else must supply."""
    op = node.op
    shape = node.shape
    dtype = node.dtype
    settings = node.settings
    if op in POINTWISE:
        return getattr(torch, op.value)(*inputs)
    if op in REDUCTIONS:
        return getattr(torch, op.value)(*inputs, node.dim, keepdim=True).to(dtype)
    match op, inputs:
        case Op.FULL, ():
            return torch.full(shape, settings.value, dtype=dtype, device=device)
        case Op.CONSTANT, ():
            return torch.tensor(settings.values, dtype=dtype, device=device).reshape(shape)
        case Op.ARANGE, ():
            return torch.arange(shape[0], dtype=dtype, device=device)
        case Op.CAST, (x,):
            return x.to(dtype)
        case Op.WHERE, (condition, x, y):
            return torch.where(condition, x, y)
        case Op.RESHAPE, (x,):
            return x.reshape(shape)
        case Op.EXPAND, (x,):
            return x.expand(shape)
        case Op.PERMUTE, (x,):
            return x.permute(settings.dims)
        case Op.SLICE, (x,):
            earlier_dims = (slice(None),) * node.dim
            return x[*earlier_dims, settings.start : settings.stop : settings.step]
        case Op.CAT, _:
            return torch.cat(inputs, node.dim)
        case Op.OVERWRITE, (x, rows):
            return x.slice_scatter(rows, 0, 0, len(rows))
        case Op.CUMSUM, (x,):
            return x.cumsum(node.dim, dtype=dtype)
        case Op.TOPK, (x,):
            return x.topk(shape[node.dim], node.dim).indices.to(dtype)
        case Op.TAKE, (x, index):
            return x.index_select(node.dim, index.reshape(-1)).reshape(shape)
        case Op.GATHER, (x, index):
            return x.gather(node.dim, index.long())
        case Op.SCATTER, (x, index, source):
            return x.scatter(node.dim, index.long(), source)
        case Op.PUT, (x, values, *indices):
            return x.index_put(tuple(indices), values)
        case Op.LINEAR, (x, weight):
            return x.to(dtype) @ weight.to(dtype).T
        case Op.MATMUL, (x, y):
            return x @ y
        case Op.OUTPUT, (outputs,):
            return outputs[settings.index]
    raise NotImplementedError(op)
