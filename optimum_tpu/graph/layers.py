"""The layers that a tuned kernel can serve, and the pass that sends some of them down the portable path instead."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from optimum_tpu.graph.ir import Graph, Node, dtype_name
from optimum_tpu.graph.state import Attention

PORTABLE = "portable"  # the name of the path in plain XLA, which serves every layer on every platform


@dataclass(frozen=True)
class GroupedProduct:
    """One device's share of a product with experts' weights `[experts, inputs, outputs]`."""

    experts: int
    inputs: int
    outputs: int
    experts_per_token: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    result_dtype: torch.dtype
    tuned: bool = True  # whether a tuned kernel may serve it

    @classmethod
    def of(cls, node: Node) -> "GroupedProduct":
        rows, weight, ids = node.inputs
        experts, inputs, outputs = weight.shape
        tuned = node.attrs.get("tuned", True)
        return cls(experts, inputs, outputs, ids.shape[1], rows.dtype, weight.dtype, node.dtype, tuned)

    def __str__(self) -> str:
        return f"experts ({self.experts} of {self.inputs} × {self.outputs}, {dtype_name(self.weight_dtype)})"


KernelLayer = Attention | GroupedProduct


def _layer_of(node: Node) -> KernelLayer | None:
    if node.op == "attention":
        return Attention.of(node)
    return GroupedProduct.of(node) if node.op == "grouped_linear" else None


def kernel_layers(graph: Graph) -> list[KernelLayer]:
    """Lists each distinct layer once, in the graph's order."""
    return list(dict.fromkeys(filter(None, map(_layer_of, graph.body))))


def untuned(graph: Graph, layers: Collection[KernelLayer]) -> Graph:
    """Returns the graph with every layer that equals one of `layers` held to the portable path."""

    def rule(node: Node) -> Node:
        return replace(node, attrs=node.attrs | {"tuned": False}) if _layer_of(node) in layers else node

    return graph.rewrite(rule)
