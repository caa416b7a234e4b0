"""Gives heads a dimension of their own where a model folded them into the tokens', as for a norm of each head."""

from dataclasses import replace

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import ELEMENTWISE, REDUCTIONS, Op
from optimum_tpu.graph.settings import Along


def unfold_heads(graph: Graph) -> Graph:
    """Computes on `[T, heads, size]` in place of `[T * heads, size]`, which cannot be sharded by head."""
    unfolded: dict[Node, Node] = {}

    def rule(node: Node) -> Node:
        if node.op is Op.RESHAPE and node.input("x") in unfolded:
            return b.reshape(unfolded[node.input("x")], node.shape, node.token_dim)
        if node.ndim != 2 or node.token_dim != 0 or node.shape[0] == 1:
            return node
        type = replace(node.type, shape=(1, *node.shape))
        if node.op is Op.RESHAPE:
            unfolded[node] = b.reshape(node.input("x"), type.shape, 0)
        elif node.op in ELEMENTWISE | REDUCTIONS and all(x in unfolded for x in node.inputs if x.dynamic):
            settings = Along(node.dim + 1) if node.op in REDUCTIONS else None
            unfolded[node] = Node(node.op, tuple(unfolded.get(x, x) for x in node.inputs), type, settings)
        return node

    return graph.rewrite(rule)
