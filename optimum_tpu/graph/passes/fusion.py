"""Gives products more to do: one for all that read the same input (Q, K and V; gate and up), and the sum after it."""

from collections import defaultdict
from dataclasses import replace

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import PRODUCTS, Op


def fuse(graph: Graph) -> Graph:
    """Fuses the products of one device's program, so each device's fused weight has its own heads side by side."""
    siblings_of = _siblings(graph)
    new = {node: node for node in graph.inputs}
    for original in graph.body:
        if original in new:  # it was fused with an earlier sibling
            continue
        node = original.with_inputs(new[x] for x in original.inputs)
        if siblings := siblings_of.get(original):
            new.update(zip(siblings, _fused(node, siblings)))
        else:
            new[original] = node
    return replace(graph, outputs=tuple(new[node] for node in graph.outputs))


def narrow_sums(graph: Graph) -> Graph:
    """Adds a product to the residual stream in their own 16 bits, which rounds as the detour through float32 does.

    In this form XLA has the product's kernel do the addition. In the other, each norm adds up several layers again.
    """

    def rule(node: Node) -> Node:
        if node.op is not Op.CAST or (wide_sum := node.input("x")).op is not Op.ADD:
            return node
        terms = [x.input("x") for x in wide_sum.inputs if x.op is Op.CAST and x.input("x").type == node.type]
        if len(terms) == 2 and any(map(_is_dense_product, terms)):
            return Node(Op.ADD, tuple(terms), node.type)
        return node

    return graph.rewrite(rule)


def _is_dense_product(node: Node) -> bool:
    """Tells whether the node is a product, with or without an adapter's change added to it."""
    if node.op is Op.ADD:
        return node.input("y").op is Op.LOW_RANK
    return node.op in (Op.LINEAR, Op.QUANTIZED_LINEAR)


def _weights(product: Node) -> dict[str, int]:
    """Returns the names of the inputs that make up a product's matrix, each with its dimension of outputs."""
    if product.op is Op.QUANTIZED_LINEAR:
        return {name: product.settings.output_dim(name) for name in product.settings.format.part_names}
    return {"weight": 0 if product.op is Op.LINEAR else 2}


def _siblings(graph: Graph) -> dict[Node, list[Node]]:
    """Maps each product that has siblings to all the products that differ from it only in their weights."""
    groups: dict[tuple, list[Node]] = defaultdict(list)
    for node in graph.find(*PRODUCTS):
        weights = [node.input(name) for name in _weights(node)]
        if not any(x.dynamic for x in weights):
            other_inputs = tuple(x for x in node.inputs if x not in weights)
            format = node.settings.format if node.op is Op.QUANTIZED_LINEAR else None
            groups[node.op, format, other_inputs, weights[0].dtype, weights[0].per_device].append(node)
    return {node: group for group in groups.values() if len(group) > 1 for node in group}


def _fused(first: Node, siblings: list[Node]) -> list[Node]:
    """Returns each sibling's columns of one product, which reads the inputs of `first`. Each keeps its own scales."""
    weights = {name: b.cat([node.input(name) for node in siblings], dim) for name, dim in _weights(first).items()}
    widths = [node.shape[-1] for node in siblings]
    product = first.replacing(first.type.resized(-1, sum(widths)), **weights)
    if product.op is Op.QUANTIZED_LINEAR:
        product = replace(product, settings=replace(product.settings, outputs=sum(widths)))
    return b.split(product, -1, widths)
