"""Counts the bytes and the arithmetic that one device's products take, from which a step's time is estimated."""

from collections.abc import Sequence
from math import prod

from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.latent import LatentAttention
from optimum_tpu.graph.ops import PRODUCTS, Op


def read_bytes(graphs: Sequence[Graph], tokens: int) -> float:
    """Returns the size of the matrices that a step of this many tokens reads, if they are routed at random."""
    total = float(sum(weight.nbytes for graph in graphs for weight in _up_projections(graph)))
    for graph in graphs:
        for product in graph.find(*PRODUCTS):
            unread = (1 - _used_share(product)) ** tokens
            total += _matrix_bytes(product) * (1 - unread)
    return total


def token_flops(graph: Graph) -> float:
    """Returns the arithmetic of one token's products with matrices."""
    in_products = sum(_matrix_size(x) * _used_share(x) for x in graph.find(*PRODUCTS))
    in_attention = sum(prod(weight.shape) for weight in _up_projections(graph))
    return 2 * (in_products + in_attention)


def _up_projections(graph: Graph) -> list[Node]:
    """Lists the matrices that latent attention multiplies by itself."""
    latents = (node for node in graph.find(Op.MIX) if isinstance(node.settings, LatentAttention))
    return [node.input(name) for node in latents for name in ("key_up", "value_up")]


def _used_share(product: Node) -> float:
    """Returns the share of a product's weight that one token uses."""
    return 1.0 if product.op is Op.LINEAR else product.settings.share


def _matrix_size(product: Node) -> int:
    if product.op is Op.QUANTIZED_LINEAR:
        return (product.settings.experts or 1) * product.settings.inputs * product.settings.outputs
    return prod(product.input("weight").shape)


def _matrix_bytes(product: Node) -> int:
    return sum(x.nbytes for name, x in zip(product.input_names, product.inputs) if name not in ("x", "ids"))
