"""The graph that both runtimes run: nodes with the operators of `ops.py`, and the number of tokens left open."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import torch

from optimum_tpu.graph.ops import SIGNATURES, Op
from optimum_tpu.graph.tensors import TensorType


class MalformedGraphError(AssertionError):
    """A rule or a pass has made a graph that makes no sense. It is a fault of this package's, not of the model's."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple["Node", ...]
    type: TensorType  # of its first output, if it has several
    settings: Any = None  # of the class that the operator's signature names
    dynamic: bool = field(init=False)  # it changes from call to call; the rest can be computed at load
    per_device: bool = field(init=False)  # the devices hold different values

    def __post_init__(self) -> None:
        self._check_signature()
        dynamic = self.op is Op.INPUT or self.token_dim is not None or any(x.dynamic for x in self.inputs)
        object.__setattr__(self, "dynamic", dynamic)
        object.__setattr__(self, "per_device", self._differs_between_devices())

    def _check_signature(self) -> None:
        if (signature := SIGNATURES.get(self.op)) is None:
            raise MalformedGraphError(f"{self.op!r} is not an operator")
        if not isinstance(self.settings, signature.settings):
            raise MalformedGraphError(f"{self.op} takes {signature.settings.__name__}, not {self.settings!r}")
        extra = len(self.inputs) - len(self.input_names)
        if extra < 0 or (extra and not signature.variadic):
            raise MalformedGraphError(f"{self.op} takes the inputs {self.input_names}, not {self.inputs}")

    def _differs_between_devices(self) -> bool:
        match self.op:
            case Op.INPUT | Op.FULL | Op.OUTPUT:
                return self.settings.per_device
            case Op.TABLE | Op.ALL_TO_ALL:
                return True
            case Op.ALL_REDUCE | Op.ALL_GATHER:
                return False
        return any(x.per_device for x in self.inputs)

    def __repr__(self) -> str:
        return f"{self.op.value}: {self.type}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def token_dim(self) -> int | None:
        return self.type.token_dim

    @property
    def nbytes(self) -> int:
        """The size on one device, in a step of one token."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def name(self) -> str:
        """The name of an input or a weight."""
        return self.settings.name

    @property
    def dim(self) -> int:
        """The dimension along which the operator works."""
        return self.settings.dim

    @property
    def is_lookup(self) -> bool:
        """Whether it picks rows of its input anew in each step, as an embedding does."""
        return self.op is Op.TAKE and self.dynamic and self.dim == 0

    @property
    def input_names(self) -> tuple[str, ...]:
        names = SIGNATURES[self.op].inputs
        return self.settings.input_names if names is None else names

    def input(self, name: str) -> "Node":
        return self.inputs[self.input_names.index(name)]

    def skipping(self, *ops: Op) -> "Node":
        """Follows the input `x` back through these operators, and returns the first node that has another."""
        node = self
        while node.op in ops:
            node = node.input("x")
        return node

    def with_inputs(self, inputs: Iterable["Node"]) -> "Node":
        inputs = tuple(inputs)
        return self if inputs == self.inputs else Node(self.op, inputs, self.type, self.settings)

    def replacing(self, type: TensorType | None = None, **inputs: "Node") -> "Node":
        """Returns the node with the named inputs replaced, and with another type if one is given."""
        new_inputs = list(self.inputs)
        for name, node in inputs.items():
            new_inputs[self.input_names.index(name)] = node
        return Node(self.op, tuple(new_inputs), type or self.type, self.settings)


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes that compute `outputs` from `inputs`. Any node can be an input, so cutting a graph copies nothing."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    donated: tuple[Node, ...] = ()  # inputs whose memory the last outputs take over, in the same order

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its inputs. The graph's own inputs come first."""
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
        """The nodes that are computed."""
        return self.nodes[len(self.inputs) :]

    def find(self, *ops: Op) -> list[Node]:
        """Lists the computed nodes that have one of these operators, in order."""
        return [node for node in self.body if node.op in ops]

    def rewrite(self, rule: Callable[[Node], Node]) -> "Graph":
        """Replaces each node, whose inputs have been replaced already, by what `rule` makes of it."""
        new = {node: node for node in self.inputs}
        for node in self.body:
            new[node] = rule(node.with_inputs(new[x] for x in node.inputs))
        return replace(self, outputs=tuple(new[node] for node in self.outputs))

    def deduplicated(self) -> "Graph":
        """Makes equal nodes one node. That is how tied weights, and layers that share keys, come to share memory."""
        seen: dict[tuple, Node] = {}
        return self.rewrite(lambda node: seen.setdefault((node.op, node.inputs, node.type, node.settings), node))

    def sized(self, tokens: int) -> "Graph":
        """Returns the graph for exactly this many tokens, which is what a runtime compiles."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(new[x] for x in node.inputs)
            new[node] = Node(node.op, inputs, TensorType(node.type.shape_for(tokens), node.dtype), node.settings)
        return Graph(tuple(new[x] for x in self.inputs), tuple(new[x] for x in self.outputs))

    def applied(self, *arguments: Node) -> tuple[Node, ...]:
        """Returns the outputs, with `arguments` in place of the first inputs."""
        new = {node: node for node in self.inputs} | dict(zip(self.inputs, arguments))
        for node in self.body:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
        return tuple(new[x] for x in self.outputs)

    def run(self, evaluate: Callable[..., Any], arguments: Iterable[Any]) -> list[Any]:
        """Interprets the graph with `evaluate(node, *values)`, and drops each value after its last use.

        The value of a node with several outputs is a tuple.
        """
        values = dict(zip(self.inputs, arguments, strict=True))
        last_use = {x: node for node in self.body for x in node.inputs} | dict.fromkeys(self.outputs)
        for node in self.body:
            values[node] = evaluate(node, *(values[x] for x in node.inputs))
            for x in node.inputs:
                if last_use.get(x) is node:
                    values.pop(x, None)
        return [values[node] for node in self.outputs]


def sources(*outputs: Node) -> list[Node]:
    """Lists these nodes and all that they are computed from, each after its inputs."""
    return Graph((), outputs).nodes


def closed(*outputs: Node, first: tuple[Node, ...] = ()) -> Graph:
    """Returns the graph whose inputs are `first`, and then every other `Op.INPUT` that `outputs` need."""
    needed = (node for node in sources(*outputs) if node.op is Op.INPUT)
    return Graph(tuple(dict.fromkeys((*first, *needed))), outputs)
