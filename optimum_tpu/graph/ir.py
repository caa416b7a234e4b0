"""The graph that both runtimes run: a few dozen operators, with the number of tokens left open.

Leaves
    input(name)                  fed at each call
    weight(name)                 a tensor of the checkpoint
    table(table)                 a constant that differs from device to device
    constant(values), full(value), arange()
Elementwise, with NumPy's broadcasting and inputs of one type
    POINTWISE, cast, where
Shapes
    reshape, expand, permute(dims), slice(dim, start, stop, step), cat(dim), overwrite (`x[: len(rows)] = rows`)
Along one dimension
    REDUCTIONS(dim), which keep it with size 1; cumsum(dim); topk(dim), which gives indices; and, as in PyTorch,
    take(dim) (`index_select`, with indices of any shape), gather(dim), scatter(dim), and put (`x[i, j] = values`)
Products
    linear (`x @ w.T`), matmul
Between devices
    all_reduce, all_gather(dim), all_to_all (`[rows, n]` to `[rows / devices, n * devices]`)
Kernels, which `ops.py` describes
    attention, dispatch, grouped_linear, combine; and once paged, write_cache and paged_attention
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch

# Named as PyTorch's functions are.
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
POINTWISE = COMPARISONS | frozenset(
    (
        "add sub mul div floor_divide remainder pow maximum minimum neg abs sign floor ceil round exp expm1 log log1p "
        "sqrt rsqrt sin cos tanh sigmoid erf bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_right_shift"
    ).split()
)
ELEMENTWISE = POINTWISE | {"cast", "where"}
REDUCTIONS = frozenset(["sum", "amax", "amin", "argmax"])
COLLECTIVES = frozenset(["all_reduce", "all_gather", "all_to_all"])


class Table:
    """An array `[devices, ...]` with a row for each device, which can be compared and hashed."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = np.ascontiguousarray(values, dtype=np.int32)
        self._hash = hash((self.values.shape, self.values.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and np.array_equal(self.values, other.values)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]  # for a step of one token
    dtype: torch.dtype
    token_dim: int | None = None  # the dimension that grows in proportion to the step's tokens
    attrs: dict[str, Any] = field(default_factory=dict)
    dynamic: bool = field(init=False)  # it changes from call to call; the rest can be computed at load
    per_device: bool = field(init=False)  # the devices hold different values

    def __post_init__(self) -> None:
        dynamic = self.op == "input" or self.token_dim is not None or any(x.dynamic for x in self.inputs)
        per_device = self.op in ("table", "all_to_all") or any(x.per_device for x in self.inputs)
        per_device = self.attrs.get("per_device", per_device and self.op not in ("all_reduce", "all_gather"))
        object.__setattr__(self, "dynamic", dynamic)
        object.__setattr__(self, "per_device", per_device)

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def sized(self, tokens: int) -> tuple[int, ...]:
        return tuple(size * tokens if dim == self.token_dim else size for dim, size in enumerate(self.shape))

    def nbytes(self, tokens: int = 1) -> int:
        return prod(self.sized(tokens)) * self.dtype.itemsize

    def resized(self, dim: int, size: int) -> tuple[int, ...]:
        dim %= self.ndim
        return (*self.shape[:dim], size, *self.shape[dim + 1 :])

    def with_inputs(self, inputs: Iterable["Node"]) -> "Node":
        inputs = tuple(inputs)
        return self if inputs == self.inputs else replace(self, inputs=inputs)


@dataclass(frozen=True, eq=False)
class Graph:
    """What is needed to get `outputs` from `inputs`. Any node can be an input, so cutting a graph copies nothing."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    donated: tuple[Node, ...] = ()  # inputs whose memory the last outputs take over, in the same order

    @cached_property
    def nodes(self) -> list[Node]:
        """Each after its inputs. The graph's own inputs come first."""
        order = dict.fromkeys(self.inputs)
        stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(self.outputs))]
        while stack:  # no recursion: a deep model is a chain of thousands of nodes
            node, rest = stack[-1]
            if (child := next((x for x in rest if x not in order), None)) is not None:
                stack.append((child, iter(child.inputs)))
                continue
            stack.pop()
            if node is not None:
                order[node] = None
        return list(order)

    @property
    def body(self) -> list[Node]:
        return self.nodes[len(self.inputs) :]

    def rewrite(self, rule: Callable[[Node], Node]) -> "Graph":
        """Replaces each node, whose inputs have been replaced already, by what `rule` makes of it."""
        new = {node: node for node in self.inputs}
        for node in self.body:
            new[node] = rule(node.with_inputs(new[x] for x in node.inputs))
        return replace(self, outputs=tuple(new[node] for node in self.outputs))

    def deduplicated(self) -> "Graph":
        """Makes equal nodes one node. That is how tied weights, and layers that share keys, come to share memory."""
        seen: dict[tuple, Node] = {}
        return self.rewrite(
            lambda n: seen.setdefault((n.op, n.inputs, n.shape, n.dtype, n.token_dim, tuple(n.attrs.items())), n)
        )

    def sized(self, tokens: int) -> "Graph":
        """The graph for exactly this many tokens, which is what a runtime compiles."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = () if node in self.inputs else tuple(new[x] for x in node.inputs)
            new[node] = Node(node.op, inputs, node.sized(tokens), node.dtype, None, node.attrs)
        return Graph(tuple(new[x] for x in self.inputs), tuple(new[x] for x in self.outputs))

    def applied(self, *arguments: Node) -> tuple[Node, ...]:
        """The outputs, with `arguments` in place of the first inputs."""
        new = dict(zip(self.inputs, (*arguments, *self.inputs[len(arguments) :])))
        for node in self.body:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
        return tuple(new[x] for x in self.outputs)

    def run(self, evaluate: Callable[..., Any], arguments: Iterable[Any]) -> list[Any]:
        """Interprets the graph with `evaluate(node, *values)`, and drops each value after its last use."""
        values = dict(zip(self.inputs, arguments, strict=True))
        last_use = {x: node for node in self.body for x in node.inputs} | dict.fromkeys(self.outputs)
        for node in self.body:
            values[node] = evaluate(node, *(values[x] for x in node.inputs))
            for x in node.inputs:
                if last_use.get(x) is node:
                    values.pop(x, None)
        return [values[node] for node in self.outputs]


def closed(*outputs: Node, donated: tuple[Node, ...] = ()) -> Graph:
    """The graph whose inputs are all the `input` nodes that `outputs` need."""
    needed = (node for node in Graph((), outputs).nodes if node.op == "input")
    # XLA pairs donated inputs with outputs by their order. In any other order, it would copy the caches around.
    return Graph(tuple(dict.fromkeys((*donated, *needed))), outputs, donated)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
