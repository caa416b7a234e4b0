"""Pads embeddings and experts to whole lanes. A TPU stores any other width transposed, and copies it on every step."""

from dataclasses import replace

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.splits import LANES


def _widened(x: Node) -> Node:
    return b.cat([x, b.like(x, "full", shape=x.resized(-1, -x.shape[-1] % LANES), value=0)], -1)


def align(graph: Graph) -> Graph:
    lookups = (node.inputs[0] for node in graph.body if node.op == "take" and node.dynamic and not node.attrs["dim"])
    tables = {x: _widened(x) for x in lookups if not x.dynamic and x.ndim == 2 and x.shape[1] > LANES}

    def rule(node: Node) -> Node:
        if node.op == "take" and node.dynamic and not node.attrs["dim"] and node.inputs[0] in tables:
            return b.narrow(b.take(tables[node.inputs[0]], 0, node.inputs[1]), -1, 0, node.shape[-1])
        if node.op == "linear" and node.inputs[1] in tables:  # a tied head
            return node.with_inputs((_widened(node.inputs[0]), tables[node.inputs[1]]))
        if node.op == "grouped_linear" and node.shape[1] % LANES:
            rows, weight, ids = node.inputs[0], _widened(node.inputs[1]), node.inputs[2]
            return b.narrow(
                replace(node, inputs=(rows, weight, ids), shape=node.resized(1, weight.shape[2])), 1, 0, node.shape[1]
            )
        return node

    return graph.rewrite(rule)
