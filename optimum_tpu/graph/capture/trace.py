"""Runs a PyTorch function on tensors without data, and writes down what it did as a graph."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.capture import aten, markers, scores
from optimum_tpu.graph.capture.translation import operator_name, translate
from optimum_tpu.graph.ir import Graph, Node

_EXAMPLE_TOKENS = 37
_TRACING = threading.Lock()  # PyTorch's tracer patches classes while it runs


def trace(function: Callable[..., Any], inputs: Sequence[Node]) -> Graph:
    """Returns the graph of a function that takes a tensor for each of `inputs`, and returns a tensor or several.

    If an input has a token dimension, the graph holds for any number of tokens, or the function is refused.
    """
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    tokens = mode.from_tensor(torch.empty(_EXAMPLE_TOKENS), static_shapes=False).shape[0]
    with mode:
        examples = [torch.empty(x.type.shape_for(tokens), dtype=x.dtype) for x in inputs]

    def marked(*tensors: Tensor) -> list[Tensor]:
        with _Substitutes():
            return tree_leaves(function(*tensors))

    with _TRACING, torch.no_grad():
        traced = make_fx(torch.func.functionalize(marked), _decompositions(), tracing_mode="symbolic")(*examples)
    shapes.fake_tensor_cache.clear()  # PyTorch's own caches keep `shapes` alive
    graph = translate(traced, inputs)
    if shapes.guards:
        raise UnsupportedError(f"its code branches on the number of tokens ({shapes.guards[0].expr})")
    return graph


class _Substitutes(torch.overrides.TorchFunctionMode):
    """Replaces two of PyTorch's functions while a trace is made."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is functional.one_hot:
            function = _one_hot
        elif function is functional.linear and not kwargs and args[1].ndim == 2:
            function = _linear
        return function(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Stands in for PyTorch's, which torch 2.9 cannot trace with an open size."""
    if num_classes <= 0:
        return functional.one_hot(tensor)
    return (tensor[..., None] == torch.arange(num_classes)).long()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Leaves one operator, which traces faster than the four that PyTorch would make."""
    product = markers.linear(x, weight)
    return product if bias is None else product + bias


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(-len(shape), 0))
    mean = x.float().mean(dims, keepdim=True)
    scale = torch.rsqrt((x - mean).square().mean(dims, keepdim=True) + eps)
    y = (x - mean) * scale
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype), mean, scale


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x.float() - x.float().mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    count = x.numel() // squares.numel()
    return (squares / (count - (1 if correction is None else correction))).to(x.dtype)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if scores.is_pairwise(x) and dim % x.ndim == x.ndim - 1:
        return markers.softmax_over_keys(x.float() if half_to_float else x)
    return torch._decomp.decompositions._softmax(x, dim, half_to_float)


@cache
def _decompositions() -> dict[Any, Callable]:
    """Returns the ways to break down the operators that have no rule."""
    ops = torch.ops.aten
    more = [ops._log_softmax, ops.gelu, ops.elu, ops.leaky_relu, ops.linalg_vector_norm, ops.repeat]
    known = {**core_aten_decompositions(), **torch._decomp.get_decompositions(more)}
    needed = {op: function for op, function in known.items() if operator_name(op) not in aten.RULES}
    own: dict[Any, Callable] = {
        ops.native_layer_norm.default: _layer_norm,
        ops.var.correction: _variance,
        ops._softmax.default: _softmax,
    }
    return needed | own
