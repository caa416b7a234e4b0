"""int8 weights with a scale for each output channel. The rounding is part of the graph, and so is done at load."""

from dataclasses import replace

import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node


def _rounded(weight: Node, dim: int) -> tuple[Node, Node]:
    """int8 values and float32 scales, which have size 1 along `dim`."""
    largest = b.cast(b.reduce("amax", b.pointwise("abs", weight), dim), torch.float32)
    scale = b.pointwise("div", b.pointwise("maximum", largest, 1e-12), 127.0)
    return b.cast(b.pointwise("round", b.pointwise("div", weight, scale, dtype=torch.float32)), torch.int8), scale


def _routers(graph: Graph) -> set[Node]:
    """Returns the weights of the last products on the way to a choice of experts, or to their gates."""
    steering = {x for node in graph.body if node.op == "combine" for x in node.inputs[1:]}
    steering |= {node for node in graph.body if node.op in ("topk", "argmax")}
    routers = set()
    for node in reversed(graph.body):
        if node in steering and node.op == "linear":
            routers.add(node.inputs[1])
        elif node in steering and node.op not in ("matmul", "attention", "combine"):
            steering.update(node.inputs)
    return routers


def quantize(graph: Graph) -> Graph:
    """It runs before sharding, so that the result does not depend on the number of devices."""
    matrices = {node.inputs[1] for node in graph.body if node.op == "linear" and not node.inputs[1].dynamic}
    matrices -= _routers(graph)  # which are small, and where rounding would change the choice of experts

    def product(node: Node, values: Node, scales: Node) -> Node:
        dtype = torch.float32 if node.dtype == torch.float16 else node.dtype  # unscaled sums overflow float16
        unscaled = replace(node, inputs=(node.inputs[0], values, *node.inputs[2:]), dtype=dtype)
        return b.pointwise("mul", unscaled, scales, dtype=node.dtype)

    def rule(node: Node) -> Node:
        if node.op == "linear" and node.inputs[1] in matrices:
            values, scale = _rounded(node.inputs[1], 1)
            return product(node, values, b.reshape(scale, values.shape[:1]))
        if node.op == "take" and node.attrs["dim"] == 0 and node.inputs[0] in matrices:  # an embedding tied to the head
            values, scale = _rounded(node.inputs[0], 1)
            return b.pointwise("mul", *(b.take(x, 0, node.inputs[1]) for x in (values, scale)), dtype=node.dtype)
        if node.op == "grouped_linear":
            _, weight, ids = node.inputs
            values, scale = _rounded(weight, 1)
            scales = b.take(b.reshape(scale, (weight.shape[0], weight.shape[2])), 0, ids)
            routing = {name: node.attrs[name] for name in ("experts", "width")}
            dispatched = b.like(node, "dispatch", scales, ids, dtype=torch.float32, **routing)
            return product(node, values, dispatched)
        return node

    return graph.rewrite(rule).deduplicated()
