"""Gives products their matrices as parts: those that a checkpoint stores, or those that rounding at load gives.

It runs before sharding, so that the result does not depend on the number of devices.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.formats import Format, PartName, Stored
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import EXPERTS, PRODUCTS, Op
from optimum_tpu.graph.passes.rounding import ROUNDINGS, rounded
from optimum_tpu.graph.quantized import BLOCK
from optimum_tpu.graph.settings import Weight
from optimum_tpu.graph.tensors import TensorType


def quantize(graph: Graph, stored: Mapping[str, Stored], rounding: str | None) -> Graph:
    """Gives each product the `stored` parts of its matrix, or rounds the matrix if `rounding` has fewer bits.

    A stored matrix in any other use is read expanded.
    """
    targets = _targets(graph, ROUNDINGS[rounding]) if rounding else {}
    rounded_weights = {}

    def product(node: Node) -> Node:
        weight = node.input("weight")
        target = targets.get(weight)
        name = _stored_name(weight, stored)
        if name and (not target or stored[name].format.element.bits <= target.element.bits):
            return _with_stored(node, name, stored[name])
        if not target:
            return node
        rounded_weights[weight] = rounded(weight, target)
        return node.replacing(weight=rounded_weights[weight])

    def tied_embedding(node: Node) -> Node:
        if node.is_lookup and node.input("x") in rounded_weights:
            return node.replacing(x=rounded_weights[node.input("x")])
        return node

    graph = graph.rewrite(lambda node: product(node) if _has_matrix(node) else node).rewrite(tied_embedding)
    if any(node.input("x").op is Op.GATHER for node in graph.find(Op.GROUPED_LINEAR)):
        graph = graph.rewrite(_keep_experts_whole)
    return graph.deduplicated()


def _has_matrix(node: Node) -> bool:
    return node.op in PRODUCTS and node.dynamic and not node.input("weight").dynamic


def _targets(graph: Graph, format: Format) -> dict[Node, Format]:
    """Returns the format that each matrix is to be rounded to."""
    *matrices, head = (node.input("weight") for node in graph.body if _has_matrix(node))
    routers = _routers(graph)  # which are small, and where rounding would change the choice of experts
    targets = {weight: format for weight in matrices if weight not in routers}
    return targets | {head: ROUNDINGS["int8"]}  # whose errors no later layer evens out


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
        elif node.op not in (Op.MATMUL, Op.LOW_RANK, Op.MIX, Op.COMBINE):
            steering.update(node.inputs)
    return routers


def _stored_name(weight: Node, stored: Mapping[str, Stored]) -> str | None:
    """Returns the name of the stored matrix that a product's weight is, if both take one side for the inputs."""
    inputs_dim = 1
    while weight.op in (Op.CAST, Op.PERMUTE):
        if weight.op is Op.PERMUTE:
            if weight.settings.dims not in ((1, 0), (0, 2, 1)):
                return None
            inputs_dim = weight.settings.dims[inputs_dim]
        weight = weight.input("x")
    if weight.op is not Op.WEIGHT or weight.name not in stored:
        return None
    is_transposed = inputs_dim != weight.ndim - 1
    return weight.name if is_transposed == stored[weight.name].transposed else None


def _with_stored(product: Node, name: str, stored: Stored) -> Node:
    """Returns the product with its weight read as the parts in which the checkpoint holds it."""
    weight = product.input("weight")
    dims = (0, 1) if product.op is Op.LINEAR else (0, 2, 1)  # between the parts' order and the product's
    shape = tuple(weight.shape[dim] for dim in dims)
    format = stored.format

    def leaf(name: str, part: PartName, type: TensorType) -> Node:
        return Node(Op.WEIGHT, (), type, Weight(name, trained=True, part=part))

    parts = {part: b.permute(leaf(name, part, type), dims) for part, type in format.part_types(shape).items()}
    x = product.input("x")
    if stored.order_of:
        x = _reordered(product, leaf(stored.order_of, "order", TensorType((*shape[:-2], shape[-1]), torch.int32)))
    return product.replacing(x=x, weight=_with_groups_of_a_block(format, parts, weight.dtype))


def _with_groups_of_a_block(format: Format, parts: dict[PartName, Node], dtype: torch.dtype) -> Node:
    """Returns the matrix with these parts, in which a group that spans blocks is cut into one for each block.

    A device takes whole groups, and a kernel whole blocks.
    """
    inputs = parts["values"].shape[1]
    group = format.group
    if group and (group % BLOCK == 0 or group >= inputs) and group != BLOCK:
        repeats = b.indices([start // group for start in range(0, inputs, BLOCK)])
        parts = {name: b.take(x, 1, repeats) if name in ("scales", "zeros") else x for name, x in parts.items()}
        format = replace(format, group=BLOCK)
    return b.dequantize(format, list(parts.values()), dtype)


def _reordered(product: Node, order: Node) -> Node:
    """Returns the product's rows with their inputs in `order`, of which each expert has its own."""
    x = product.input("x")
    if product.op is Op.LINEAR:
        return b.take(x, -1, order)
    ids = product.input("ids")
    routing = replace(product.settings, down=False)
    orders = Node(Op.DISPATCH, (b.take(order, 0, ids), ids), x.type.to(torch.int32), routing)
    return b.gather(x, 1, orders)


def _keep_experts_whole(node: Node) -> Node:
    """Forbids devices to share an expert. A run of its reordered inputs would come from all over its hidden layer."""
    return replace(node, settings=replace(node.settings, divisible=False)) if node.op in EXPERTS else node
