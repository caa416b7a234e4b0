"""The layers that a tuned kernel can serve, and the pass that sends some of them down the portable path instead."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.mixing import MixingLayer
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.quantized import QuantizedProduct
from optimum_tpu.graph.tensors import dtype_name

PORTABLE = "portable"  # the name of the path in plain XLA, which serves every layer on every platform


@dataclass(frozen=True)
class GroupedProduct:
    """One device's share of a product with experts' weights `[experts, inputs, outputs]`."""

    experts: int
    inputs: int
    outputs: int
    experts_per_token: int
    dtype: torch.dtype
    tuned: bool = True  # whether a tuned kernel may serve it

    @classmethod
    def of(cls, node: Node) -> "GroupedProduct":
        experts, inputs, outputs = node.input("weight").shape
        return cls(experts, inputs, outputs, node.input("ids").shape[1], node.dtype, node.settings.tuned)

    def __str__(self) -> str:
        return f"experts ({self.experts} of {self.inputs} × {self.outputs}, {dtype_name(self.dtype)})"


KernelLayer = MixingLayer | GroupedProduct | QuantizedProduct


def _layer_of(node: Node) -> KernelLayer | None:
    if node.op in (Op.MIX, Op.QUANTIZED_LINEAR):
        return node.settings
    if node.op is Op.GROUPED_LINEAR:
        return GroupedProduct.of(node)
    return None


def kernel_layers(graph: Graph) -> list[KernelLayer]:
    """Lists each distinct layer once, in the graph's order."""
    return list(dict.fromkeys(filter(None, map(_layer_of, graph.body))))


def untuned(graph: Graph, layers: Collection[KernelLayer]) -> Graph:
    """Returns the graph with every layer that equals one of `layers` held to the portable path."""

    def rule(node: Node) -> Node:
        if _layer_of(node) not in layers:
            return node
        return replace(node, settings=replace(node.settings, tuned=False))

    return graph.rewrite(rule)
