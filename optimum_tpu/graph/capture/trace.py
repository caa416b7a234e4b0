"""Runs a PyTorch function on tensors without data, and writes down what it did as a graph."""

import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import axes
from optimum_tpu.graph.capture import aten, complex_numbers, markers
from optimum_tpu.graph.ir import Graph, Node

_EXAMPLE_TOKENS = 37
_TRACING = threading.Lock()  # PyTorch's tracer patches classes while it runs
# A TPU has no 64-bit arithmetic, and a complex tensor becomes two real ones.
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32, torch.complex64: torch.float32}
# Operators whose sizes can be read off the result, so that the number of tokens may be among their arguments.
_SIZED_BY_RESULT = frozenset(
    "view _unsafe_view expand slice slice_scatter empty empty_strided empty_permuted zeros ones full arange".split()
    + [f"new_{name}" for name in ("empty", "zeros", "ones", "full")]
)


def trace(function: Callable[..., Any], inputs: Sequence[Node]) -> Graph:
    """`function` takes a tensor for each of `inputs`, and returns a tensor or several.

    If an input has a token dimension, the graph holds for any number of tokens, or the function is refused.
    """
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    tokens = mode.from_tensor(torch.empty(_EXAMPLE_TOKENS), static_shapes=False).shape[0]
    with mode:
        examples = [torch.empty(x.sized(tokens), dtype=x.dtype) for x in inputs]

    def marked(*tensors: Tensor) -> list[Tensor]:
        with _KeepLinear():
            return tree_leaves(function(*tensors))

    with _TRACING, torch.no_grad():
        traced = make_fx(torch.func.functionalize(marked), _decompositions(), tracing_mode="symbolic")(*examples)
    shapes.fake_tensor_cache.clear()  # PyTorch's own caches keep `shapes` alive
    graph = _Translator(traced, inputs).translate()
    if shapes.guards:
        raise UnsupportedError(f"its code branches on the number of tokens ({shapes.guards[0].expr})")
    return graph


class _KeepLinear(torch.overrides.TorchFunctionMode):
    """One operator traces faster than the four that PyTorch would make of it."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.one_hot:  # torch 2.9 cannot trace its own with an open size
            classes = args[1] if len(args) > 1 else (kwargs or {}).get("num_classes", -1)
            return (args[0][..., None] == torch.arange(classes)).long() if classes > 0 else function(args[0])
        if function is not torch.nn.functional.linear or kwargs or args[1].ndim != 2:
            return function(*args, **(kwargs or {}))
        x, weight, bias = (*args, None)[:3]
        return markers.linear(x, weight) if bias is None else markers.linear(x, weight) + bias


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(-len(shape), 0))
    mean = x.float().mean(dims, keepdim=True)
    scale = torch.rsqrt((x - mean).square().mean(dims, keepdim=True) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype), mean, scale


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x.float() - x.float().mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    count = x.numel() // squares.numel()
    return (squares / (count - (1 if correction is None else correction))).to(x.dtype)


@cache
def _decompositions() -> dict[Any, Callable]:
    a = torch.ops.aten
    extra = torch._decomp.get_decompositions(
        [a._softmax, a._log_softmax, a.gelu, a.elu, a.leaky_relu, a.linalg_vector_norm, a.repeat]
    )
    table = {op: f for op, f in {**core_aten_decompositions(), **extra}.items() if _name(op) not in aten.RULES}
    return {**table, a.native_layer_norm.default: _layer_norm, a.var.correction: _variance}


def _name(target: Any) -> str:
    return target.__name__.partition(".")[0]


def _is_private(node: Any) -> bool:
    """Whether changing it in place is the same as making a new tensor. Some of PyTorch's decompositions do that."""
    return len(node.users) == 1 and not getattr(node.target, "is_view", True)


def _keeps_shape(node: Any) -> bool:
    return str(node.meta["val"].shape) == str(node.args[0].meta["val"].shape)  # as text, which adds no guard


def _blank(value: Any) -> Any:
    """A node with no operator, shaped as the traced value is."""
    if isinstance(value, (tuple, list)):
        return [_blank(part) for part in value]
    shape, token_dims = [], []
    for dim, size in enumerate(value.shape):
        expression = size.node.expr if isinstance(size, torch.SymInt) else None
        if expression is None or expression.is_number:
            shape.append(int(size))
            continue
        multiple, symbol = expression.as_coeff_Mul()
        if not symbol.is_Symbol or symbol.name.startswith("u"):
            raise UnsupportedError("makes a tensor whose size depends on the data or on neighbouring tokens")
        shape.append(int(multiple))
        token_dims.append(dim)
    if len(token_dims) > 1:
        raise UnsupportedError("relates tokens to each other outside transformers' attention interface")
    return Node("", (), tuple(shape), _NARROWED.get(value.dtype, value.dtype), next(iter(token_dims), None))


class _Translator:
    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Node]) -> None:
        self.traced, self.inputs = traced, tuple(inputs)
        self.done: dict[fx.Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs))
        self.checked = set(inputs)

    def translate(self) -> Graph:
        *body, output = self.traced.graph.nodes
        live = set(output.all_input_nodes)
        for node in reversed(body):
            if node.op == "call_function" and _name(node.target).endswith("_") and not _is_private(node.args[0]):
                raise UnsupportedError("it changes a weight or a buffer as it runs")
            if node in live:
                needed = node.all_input_nodes[
                    node.target is markers.mask.default :
                ]  # a mask's first argument is its shape
                live.update(x for x in needed if not isinstance(x.meta.get("val"), torch.SymInt))
        for node in body:
            if node in live and node not in self.done:
                try:
                    self.done[node] = self._translate(node)
                except UnsupportedError as error:
                    raise UnsupportedError(f"`{_name(node.target)}`{self._near(node)} {error}") from None
        return Graph(self.inputs, tuple(self.done[x] for x in output.args[0]))

    def _translate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            value = getattr(self.traced, str(node.target))
            return replace(_blank(value), op="constant", attrs={"values": tuple(value.flatten().tolist())})
        name = _name(node.target).removesuffix("_")
        if name == "mask":
            attrs = dict(zip(("window", "chunk", "problem"), node.args[2:]))
            if isinstance(blocks := node.args[1], fx.Node) and not axes.is_filled(self.done[blocks], -1):
                attrs["problem"] = "blocks of tokens that see ahead"
            return Node("mask", (), (), torch.bool, None, attrs)
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: self._argument(x, name))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if name in ("alias", "_to_copy", "slice") and getattr(args[0], "op", None) == "mask" and _keeps_shape(node):
            return args[0]
        values = (x.meta.get("val") for x in (node, *node.all_input_nodes))
        rules = complex_numbers.RULES if any(isinstance(x, Tensor) and x.is_complex() for x in values) else aten.RULES
        if name not in rules:
            raise UnsupportedError("is not an operator that the engine has")
        grows = name in ("mul", "pow") and node.meta["val"].dtype == torch.int64
        if grows and all(not axes.is_filled(x, 1) if isinstance(x, Node) else abs(x) > 1024 for x in args):
            raise UnsupportedError("may need 64-bit integers")
        result = rules[name](_blank(node.meta["val"]), *args, **kwargs)
        unchecked = tree_leaves(result)
        while unchecked:
            if (x := unchecked.pop()) not in self.checked:
                axes.check_tokens_stay_apart(x)
                self.checked.add(x)
                unchecked += x.inputs
        return result

    def _argument(self, node: fx.Node, consumer: str) -> Any:
        if node in self.done:
            return self.done[node]
        value = node.meta["val"]
        if not isinstance(value, torch.SymInt) or (consumer not in _SIZED_BY_RESULT and not value.node.expr.is_number):
            raise UnsupportedError("computes with the number of tokens")
        return int(value) if value.node.expr.is_number else None

    def _near(self, node: fx.Node) -> str:
        """Names the layer by the weight that was last used."""
        while node.op != "root":
            for x in node.all_input_nodes:
                if x.op == "placeholder" and self.done[x].op == "weight":
                    return f" near {self.done[x].attrs['name'].rpartition('.')[0]}"
            node = node.prev
        return ""
