"""Adds to products the low-rank change of the adapter that each token has chosen.

All slots are multiplied at once, and each token keeps only its own slot's columns. That reads every adapter in every
step, but takes two plain products whatever the mix of adapters, and so needs no kernel.
"""

from collections import defaultdict

import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.adapters import AdapterSlots, Factor, factor_name
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.settings import Weight
from optimum_tpu.graph.tensors import TensorType


def adaptable(graph: Graph) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of each weight that can be a target: one that only multiplies tokens as it is.

    The head cannot be one, since it runs apart from the layers.
    """
    *products, head = (node for node in graph.find(Op.LINEAR) if node.dynamic)
    shapes = {}
    for node in products:
        if name := _target_of(node):
            outputs, inputs = node.input("weight").shape
            shapes[name] = (outputs, inputs)
    shapes.pop(_target_of(head) or "", None)
    return shapes


def _target_of(product: Node) -> str | None:
    """Returns the name of a product's weight, if an adapter can change that product."""
    x = product.input("x")
    weight = product.input("weight").skipping(Op.CAST, Op.PERMUTE)
    has_a_row_for_each_token = x.token_dim is not None and x.shape[x.token_dim] == 1
    return weight.name if weight.op is Op.WEIGHT and has_a_row_for_each_token else None


def adapt(graph: Graph, slots: AdapterSlots) -> Graph:
    """Returns the graph with one more input: each token's slot `[T]`, counted from 1. The base model has 0."""
    choices = b.placeholder("adapters", (1,), torch.int32, token_dim=0)
    slot_of_column = b.indices([1 + column // slots.rank for column in range(slots.width)])
    own_columns = b.pointwise(Op.EQ, b.unsqueeze(choices, 1), slot_of_column)

    def rule(node: Node) -> Node:
        target = _target_of(node) if node.op is Op.LINEAR else None
        if target is None or target not in slots.targets:
            return node
        x, weight = node.inputs
        outputs, inputs = weight.shape
        down = _factor(target, "lora_A", TensorType((slots.width, inputs), x.dtype))
        up = _factor(target, "lora_B", TensorType((outputs, slots.width), x.dtype))
        change = Node(Op.LOW_RANK, (x, down, up, own_columns), node.type)
        return Node(Op.ADD, (node, change), node.type)

    return Graph((*graph.inputs, choices), graph.rewrite(rule).outputs)


def _factor(target: str, factor: Factor, type: TensorType) -> Node:
    return Node(Op.WEIGHT, (), type, Weight(factor_name(target, factor), trained=False))


def expand_low_rank(graph: Graph) -> Graph:
    """Turns the changes in one device's program into plain products. Those of one input share the first of the two.

    It runs after fusion, so that no array holds both a base weight and an adapter's, which are replaced apart.
    """
    siblings = defaultdict(list)
    for node in graph.find(Op.LOW_RANK):
        siblings[node.input("x"), node.input("down").per_device].append(node)
    siblings_of = {node: group for group in siblings.values() for node in group}

    new = {node: node for node in graph.inputs}
    for node in graph.body:
        if node in new:  # it was expanded with an earlier sibling
            continue
        if group := siblings_of.get(node):
            new.update(zip(group, _products(new[node.input("x")], new[node.input("columns")], group)))
        else:
            new[node] = _with_one_all_reduce(node.with_inputs(new[x] for x in node.inputs))
    return Graph(graph.inputs, tuple(new[node] for node in graph.outputs))


def _products(x: Node, own_columns: Node, changes: list[Node]) -> list[Node]:
    """Returns each of the `Op.LOW_RANK` changes of `x` as two products, of which they share the first."""
    downs = [change.input("down") for change in changes]
    reduced = b.linear(x, b.cat(downs, 0))
    is_own = b.reshape(own_columns, (*[1] * (x.ndim - 1), own_columns.shape[-1]), x.token_dim)
    widths = [down.shape[0] for down in downs]
    kept = (b.where(is_own, columns, 0, x.dtype) for columns in b.split(reduced, -1, widths))
    return [b.linear(rows, change.input("up")) for rows, change in zip(kept, changes)]


def _with_one_all_reduce(node: Node) -> Node:
    """Adds two partial sums before they are exchanged, so that an adapter costs no collective."""
    if node.op is Op.ADD and all(x.op is Op.ALL_REDUCE and x.type == node.type for x in node.inputs):
        return Node(Op.ALL_REDUCE, (node.with_inputs(x.input("x") for x in node.inputs),), node.type)
    return node
