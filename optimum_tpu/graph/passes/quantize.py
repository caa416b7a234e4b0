"""int8 weights with a scale for each output channel. The rounding is part of the graph, and so is done at load."""

import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.settings import Experts


def quantize(graph: Graph) -> Graph:
    """Rounds the matrices. It runs before sharding, so that the result does not depend on the number of devices."""
    matrices = {weight for node in graph.find(Op.LINEAR) if not (weight := node.input("weight")).dynamic}
    matrices -= _routers(graph)  # which are small, and where rounding would change the choice of experts

    def rule(node: Node) -> Node:
        if node.op is Op.LINEAR and node.input("weight") in matrices:
            return _linear(node)
        if node.op is Op.TAKE and node.dim == 0 and node.input("x") in matrices:
            return _tied_embedding(node)
        if node.op is Op.GROUPED_LINEAR:
            return _grouped_linear(node)
        return node

    return graph.rewrite(rule).deduplicated()


def _routers(graph: Graph) -> set[Node]:
    """Returns the weights of the last products on the way to a choice of experts, or to their gates."""
    steering = {node.input(name) for node in graph.find(Op.COMBINE) for name in ("gates", "ids")}
    steering.update(graph.find(Op.TOPK, Op.ARGMAX))
    routers = set()
    for node in reversed(graph.body):
        if node not in steering:
            continue
        if node.op is Op.LINEAR:
            routers.add(node.input("weight"))
        elif node.op not in (Op.MATMUL, Op.MIX, Op.COMBINE):
            steering.update(node.inputs)
    return routers


def _linear(node: Node) -> Node:
    values, scales = _rounded(node.input("weight"))
    return _scaled_product(node, values, b.reshape(scales, values.shape[:1]))


def _tied_embedding(node: Node) -> Node:
    values, scales = _rounded(node.input("x"))
    ids = node.input("index")
    return b.pointwise(Op.MUL, b.take(values, 0, ids), b.take(scales, 0, ids), dtype=node.dtype)


def _grouped_linear(node: Node) -> Node:
    values, scales = _rounded(node.input("weight"))
    experts, _, outputs = values.shape
    ids = node.input("ids")
    token_scales = b.take(b.reshape(scales, (experts, outputs)), 0, ids)
    routing = Experts(node.settings.count, node.settings.width)
    row_scales = Node(Op.DISPATCH, (token_scales, ids), node.type.to(torch.float32), routing)
    return _scaled_product(node, values, row_scales)


def _rounded(weight: Node) -> tuple[Node, Node]:
    """Returns int8 values and float32 scales for a weight whose dimension 1 is its inputs. The scales have one."""
    largest = b.cast(b.reduce(Op.AMAX, b.pointwise(Op.ABS, weight), 1), torch.float32)
    scales = b.pointwise(Op.DIV, b.pointwise(Op.MAXIMUM, largest, 1e-12), 127.0)
    steps = b.pointwise(Op.DIV, weight, scales, dtype=torch.float32)
    return b.cast(b.pointwise(Op.ROUND, steps), torch.int8), scales


def _scaled_product(node: Node, values: Node, scales: Node) -> Node:
    dtype = torch.float32 if node.dtype == torch.float16 else node.dtype  # unscaled sums overflow float16
    unscaled = node.replacing(node.type.to(dtype), weight=values)
    return b.pointwise(Op.MUL, unscaled, scales, dtype=node.dtype)
