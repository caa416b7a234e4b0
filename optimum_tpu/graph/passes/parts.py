"""Cuts one device's graph into what is computed at load, what runs for every token, and the head."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node, closed
from optimum_tpu.graph.layers import KernelLayer, untuned
from optimum_tpu.graph.passes.alignment import align
from optimum_tpu.graph.passes.fusion import fuse
from optimum_tpu.graph.passes.quantize import quantize
from optimum_tpu.graph.passes.sharding import shard


@dataclass(frozen=True)
class Parts:
    layers: Graph  # tokens and positions `[T]`, and parameters, to hidden states `[T, H]`
    head: Graph  # hidden states, and parameters, to this device's logits
    parameters: dict[str, Node]  # how each parameter follows from the checkpoint's tensors
    vocab_size: int

    @classmethod
    def of(cls, captured: Graph, devices: int, int8: bool = False, aligned: bool = False) -> "Parts":
        graph = fuse(shard(quantize(captured) if int8 else captured, devices))
        graph, parameters = _fold(align(graph) if aligned else graph)
        (logits,) = graph.outputs
        cut = _head_input(logits)
        hidden = Node("input", (), (1, cut.nbytes() // cut.dtype.itemsize), cut.dtype, 0, {"name": "hidden"})
        if cut.per_device:
            hidden = b.like(hidden, "input", name="hidden", per_device=True)
        (logits,) = Graph((cut,), (logits,)).applied(b.reshape(hidden, cut.shape, cut.token_dim))
        layers = _starting_with(graph.inputs, b.reshape(cut, hidden.shape, 0))
        return cls(layers, _starting_with((hidden,), logits), parameters, captured.outputs[0].shape[1])

    def untuned(self, layers: Collection[KernelLayer]) -> "Parts":
        """Returns the parts with these layers held to the portable path."""
        return replace(self, layers=untuned(self.layers, layers))

    @property
    def weight_bytes(self) -> int:
        """On each device."""
        return sum(node.nbytes() for node in self.parameters.values())

    def step_bytes(self, tokens: int) -> float:
        """The matrices that a step must read on each device, if its tokens are routed to experts at random."""
        return sum(x.inputs[1].nbytes() * (1 - (1 - _share(x)) ** tokens) for x in _products(self.layers, self.head))

    @property
    def token_flops(self) -> float:
        """What each device multiplies for a token of a prompt, attention aside."""
        return sum(2 * prod(x.inputs[1].shape) * _share(x) for x in _products(self.layers))

    @property
    def tensors(self) -> dict[str, Node]:
        """What the checkpoint must supply. A vision tower is not among it."""
        return {x.attrs["name"]: x for x in Graph((), tuple(self.parameters.values())).nodes if x.op == "weight"}

    @property
    def parameter_count(self) -> int:
        return sum(prod(node.shape) for node in self.tensors.values() if node.attrs["trained"])


def _products(*graphs: Graph) -> list[Node]:
    return [node for graph in graphs for node in graph.body if node.op in ("linear", "grouped_linear")]


def _share(product: Node) -> float:
    """Of its weight, that one token uses."""
    return product.attrs["share"] if product.op == "grouped_linear" else 1.0


def _starting_with(first: tuple[Node, ...], output: Node) -> Graph:
    return Graph(tuple(dict.fromkeys((*first, *closed(output).inputs))), (output,))


def _fold(graph: Graph) -> tuple[Graph, dict[str, Node]]:
    """Whatever follows from the weights alone becomes a parameter: cut, fused, transposed and rounded at load."""
    loaded: set[Node] = set()
    for node in graph.body:
        if not node.dynamic and (node.op in ("weight", "table") or not loaded.isdisjoint(node.inputs)):
            loaded.add(node)
    used = dict.fromkeys(x for node in graph.body if node.dynamic for x in node.inputs if x in loaded)
    parameters = {f"parameter{i}": node for i, node in enumerate(used)}
    inputs = [b.placeholder(name, node.shape, node.dtype, node.per_device) for name, node in parameters.items()]
    outputs = Graph((*graph.inputs, *used), graph.outputs).applied(*graph.inputs, *inputs)
    return Graph(graph.inputs, outputs), parameters


def _head_input(logits: Node) -> Node:
    """The input of the last product, if the logits depend on the tokens through it alone."""
    node = logits
    while len(varying := [x for x in dict.fromkeys(node.inputs) if x.token_dim is not None]) == 1:
        if node.op == "linear":
            return varying[0]
        (node,) = varying
    return logits
