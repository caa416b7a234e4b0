"""Makes one product of all those that read the same input: Q, K and V; gate and up."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node

_OUTPUT_DIM = {"linear": 0, "grouped_linear": 2}  # of the weight


def fuse(graph: Graph) -> Graph:
    """It runs on one device's program, so each device's fused weight has its own heads side by side."""
    siblings: dict[tuple, list[Node]] = defaultdict(list)
    for node in graph.body:
        if node.op in _OUTPUT_DIM and not (weight := node.inputs[1]).dynamic:
            siblings[node.op, node.inputs[0], node.inputs[2:], weight.dtype, weight.per_device].append(node)
    families = {node: family for family in siblings.values() if len(family) > 1 for node in family}

    new = {node: node for node in graph.inputs}
    for original in graph.body:
        if original in new:
            continue
        node = new[original] = original.with_inputs(new[x] for x in original.inputs)
        if family := families.get(original):
            weight = b.cat([member.inputs[1] for member in family], _OUTPUT_DIM[node.op])
            edges = [0, *accumulate(member.shape[-1] for member in family)]
            fused = replace(node, inputs=(node.inputs[0], weight, *node.inputs[2:]), shape=node.resized(-1, edges[-1]))
            new.update({member: b.narrow(fused, -1, *edges[i : i + 2]) for i, member in enumerate(family)})
    return replace(graph, outputs=tuple(new[node] for node in graph.outputs))
