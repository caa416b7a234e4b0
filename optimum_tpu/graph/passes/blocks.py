"""Finds the blocks of a model: the stretches in which each device holds only its own heads or hidden units."""

from math import prod

import numpy as np

from optimum_tpu.graph import splits
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import ELEMENTWISE, Op
from optimum_tpu.graph.recurrent import History
from optimum_tpu.graph.splits import Split

_STAYS_INSIDE = ELEMENTWISE | {Op.RESHAPE, Op.PERMUTE, Op.SLICE, Op.CAT}


class Blocks:
    """A block opens at a widening product or a split mixing layer, and the next product closes it."""

    def __init__(self, graph: Graph, devices: int) -> None:
        self.shares = {node: node.settings.share(devices) for node in graph.find(Op.MIX)}
        self._devices = devices
        # Each node inside a block, and the mixing layer whose heads it is made of, if there is one.
        self._inside: dict[Node, Node | None] = {}
        for node in graph.body:
            self._add(node)

    def __contains__(self, node: Node) -> bool:
        return node in self._inside

    def hidden_units(self, x: Node) -> np.ndarray:
        """Returns each device's indices of the last dimension of `x`: those of its own heads, if `x` has heads."""
        width = x.shape[-1]
        if (mix := self._inside[x]) and (heads := self.shares[mix].result):
            head_size, rest = divmod(width, mix.shape[heads.dim])
            if not rest:
                return (heads.indices[..., None] * head_size + np.arange(head_size)).reshape(self._devices, -1)
        return splits.evenly(width, self._devices)

    def own_heads(self, node: Node) -> Split | None:
        """Returns each device's part of a node that holds a split mixing layer's heads, apart or end to end."""
        if not (mix := self._inside.get(node)) or not (heads := self.shares[mix].result):
            return None
        if node.token_dim != node.ndim - 1 and node.shape[-1] == prod(mix.shape):
            return Split.of(node.ndim - 1, self.hidden_units(node))
        extra_dims = node.ndim - mix.ndim  # such as the batch's
        if node.token_dim == extra_dims and node.shape[extra_dims:] == mix.shape:
            return Split(heads.dim + extra_dims, heads.table)
        return None

    def _add(self, node: Node) -> None:
        """Notes the node if it is inside a block. Its inputs have been seen already."""
        inside = self._inside
        if node.op is Op.MIX and self.shares[node].result:
            inside[node] = node
        elif node.op in (Op.LINEAR, Op.LOW_RANK) and node.dynamic and node.input("x") not in inside:
            inside[node] = None
        elif isinstance(node.settings, History) and node.input("x") in inside:
            inside[node] = inside[node.input("x")]
        elif node.op in _STAYS_INSIDE:
            varying = [x for x in node.inputs if x.dynamic]
            large = varying if node.op is Op.CAT else [x for x in varying if prod(x.shape) >= prod(node.shape)]
            mix = next(filter(None, map(inside.get, large)), None)
            if mix or (large and all(x in inside for x in large)):
                inside[node] = mix
