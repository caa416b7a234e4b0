"""Pads embeddings and experts to whole lanes. A TPU stores any other width transposed, and copies it on every step."""

from optimum_tpu.arithmetic import round_up
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.splits import LANES


def align(graph: Graph) -> Graph:
    looked_up = (node.input("x") for node in graph.body if node.is_lookup)
    embeddings = {x: _widened(x) for x in looked_up if not x.dynamic and x.ndim == 2 and x.shape[1] > LANES}

    def rule(node: Node) -> Node:
        if node.is_lookup and node.input("x") in embeddings:
            rows = b.take(embeddings[node.input("x")], 0, node.input("index"))
            return b.narrow(rows, -1, 0, node.shape[-1])
        if node.op is Op.LINEAR and node.input("weight") in embeddings:  # a tied head
            return node.replacing(x=_widened(node.input("x")), weight=embeddings[node.input("weight")])
        if node.op is Op.GROUPED_LINEAR and node.shape[1] % LANES:
            weight = _widened(node.input("weight"))
            product = node.replacing(node.type.resized(1, weight.shape[2]), weight=weight)
            return b.narrow(product, 1, 0, node.shape[1])
        return node

    return graph.rewrite(rule)


def _widened(x: Node) -> Node:
    return b.pad(x, -1, round_up(x.shape[-1], LANES))
