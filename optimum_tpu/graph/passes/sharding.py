"""Turns the model's graph into the program of one device among several (tensor parallelism).

The plan follows from the graph alone. A mixing layer wants its own heads; a product that closes a block wants its own
share of the block's hidden units; the result wants its own share of the vocabulary. Those wishes travel backwards
through every operator that is independent along the wished-for dimension, until they reach weights. Anything else
is computed whole and then cut, so an unusual layer costs speed, never correctness.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, starmap

import numpy as np

from optimum_tpu.graph import axes, splits
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import EXPERTS, Op
from optimum_tpu.graph.passes.blocks import Blocks
from optimum_tpu.graph.passes.cuts import cut, over_own_inputs, zeroed
from optimum_tpu.graph.passes.expert_sharding import expert_recipes
from optimum_tpu.graph.passes.recipes import Recipe, Unused, type_of_part
from optimum_tpu.graph.recurrent import History
from optimum_tpu.graph.splits import VOCABULARY_BLOCK, Part, Split


def shard(graph: Graph, devices: int) -> Graph:
    """Returns one device's graph. Its logits are its own run of the vocabulary, padded at the end.

    Any further outputs are whole.
    """
    logits, *taps = graph.outputs
    vocabulary = Split.of(1, splits.evenly(logits.shape[1], devices, VOCABULARY_BLOCK))
    recipes = _Planner(graph, devices).plan(vocabulary)
    built: dict[Node, dict[Part, Node]] = {node: {None: node} for node in graph.inputs}

    def get(node: Node, part: Part) -> Node:
        """Returns a part as it was built, or else cuts it from the whole, which may have to be gathered first."""
        parts = built[node]
        if part not in parts and None not in parts:
            split, local = next(iter(parts.items()))
            assert split
            parts[None] = _join(local, split, node.shape[split.dim], devices)
        if part and part not in parts:
            parts[part] = cut(parts[None], part.dim, part.indices)
        return parts[part]

    for node in graph.body:
        built[node] = {recipe.gives: recipe.build(*starmap(get, recipe.used(node))) for recipe in recipes[node]}
    return Graph(graph.inputs, (get(logits, vocabulary), *(get(tap, None) for tap in taps))).deduplicated()


def _join(local: Node, split: Split, size: int, devices: int) -> Node:
    """Gathers the devices' parts into the whole, in its own order and without the padding."""
    gathered = b.all_gather(local, split.dim, devices)
    _, order = np.unique(split.indices, return_index=True)
    if np.array_equal(order, np.arange(size)):
        return b.narrow(gathered, split.dim, 0, size)
    return b.take(gathered, split.dim, b.indices(order.tolist()))


def _is_narrow(weight: Node) -> bool:
    """Tells whether a product is cheaper to repeat on each device than to gather."""
    outputs, inputs = weight.shape
    return outputs <= 1024 and outputs * 8 <= inputs


class _Planner:
    def __init__(self, graph: Graph, devices: int) -> None:
        self.graph = graph
        self.devices = devices
        self.blocks = Blocks(graph, devices)

    def plan(self, output: Split) -> dict[Node, list[Recipe]]:
        """Chooses each node's recipes, from the output backwards."""
        wanted: dict[Node, dict[Part, None]] = defaultdict(dict)  # each an ordered set
        logits, *taps = self.graph.outputs
        wanted[logits][output] = None
        for tap in taps:
            wanted[tap][None] = None
        recipes = {}
        for node in reversed(self.graph.body):
            recipes[node] = self._recipes(node, list(wanted[node]))
            for recipe in recipes[node]:
                for x, part in recipe.used(node):
                    wanted[x][part] = None
        return recipes

    def _recipes(self, node: Node, parts: list[Part]) -> list[Recipe]:
        """Returns recipes for the `parts` that are wanted of a node, or one from whose result they can all be had."""
        whole_is_wanted = None in parts
        if not node.dynamic:  # computed and cut at load
            return [self._whole(node)]
        if isinstance(node.settings, History):
            return self._history(node, parts)
        if node.op is Op.MIX:
            return [self._mix(node)]
        if node.op is Op.SUM and (heads := self.blocks.own_heads(node.input("x"))) and heads.dim == node.dim:
            return [self._closing_sum(node, heads)]
        if node.op in EXPERTS:
            return expert_recipes(node, parts, self.devices)
        if whole_is_wanted and self._is_embedding(node):
            return [self._embedding(node)]
        if whole_is_wanted and node.op is Op.LOW_RANK and node.input("x") in self.blocks:
            return [self._closing_product(node)]
        if whole_is_wanted and node.op is Op.LINEAR and not node.input("weight").dynamic:
            if node.input("x") in self.blocks:
                return [self._closing_product(node)]
            if not _is_narrow(node.input("weight")):
                parts = [Split.of(node.ndim - 1, splits.evenly(node.shape[-1], self.devices))]
        elif whole_is_wanted and (heads := self.blocks.own_heads(node)):
            parts = [heads]  # gathered here, or all that it is made of would be computed whole
        recipes = [recipe for part in parts if part and (recipe := self._part(node, part))]
        return recipes if len(recipes) == len(parts) else [self._whole(node)]

    def _whole(self, node: Node) -> Recipe:
        return Recipe(None, [None] * len(node.inputs), lambda *inputs: node.with_inputs(inputs))

    def _part(self, node: Node, part: Split) -> Recipe | None:
        """Returns a recipe for this part alone, if the operator is independent along its dimension."""
        needs: list[Part]
        if node.op is Op.SLICE and part.dim == node.dim:  # this is what takes a fused projection apart
            indices = node.settings.start + part.indices * node.settings.step
            return Recipe(part, [Split.of(part.dim, indices)], lambda x: x)
        if node.op is Op.CAT and part.dim == node.dim:
            return self._part_of_cat(node, part)
        if node.op is Op.RESHAPE and (found := axes.reshaped_part(node, part.dim, part.indices)):
            needs = [Split.of(*found)]
        elif (dims := axes.input_dims(node, part.dim)) is not None:
            needs = [None if dim is None else Split(dim, part.table) for dim in dims]
        else:
            return None
        return Recipe(part, needs, lambda *inputs: Node(node.op, inputs, type_of_part(node, part), node.settings))

    def _part_of_cat(self, node: Node, part: Split) -> Recipe | None:
        """Returns a recipe if every device wants as much of each input as the others do, in the inputs' order."""
        edges = np.cumsum([0, *(x.shape[node.dim] for x in node.inputs)])
        sources = np.searchsorted(edges, part.indices, side="right") - 1  # the input in which each index lies
        if (sources != np.sort(sources[0])).any():
            return None
        indices = (part.indices[:, sources[0] == i] - edge for i, edge in enumerate(edges[:-1]))
        needs = [Split.of(node.dim, own) if own.size else Unused() for own in indices]
        return Recipe(part, needs, lambda *inputs: b.cat(inputs, node.dim))

    def _history(self, node: Node, parts: list[Part]) -> list[Recipe]:
        """Keeps all the channels that are wanted of a device side by side, in one state."""
        runs = [part for part in parts if part and part.dim == 2]
        if len(runs) < len(parts):
            return [self._whole(node)]
        runs.sort(key=lambda run: run.indices.min())
        channels = Split.of(1, np.concatenate([run.indices for run in runs], axis=1))
        layer = replace(node.settings, channels=channels.size)

        def build(start: int, stop: int, x: Node) -> Node:
            return b.narrow(Node(Op.MIX, (x,), node.type.resized(2, channels.size), layer), 2, start, stop)

        edges = pairwise([0, *accumulate(run.size for run in runs)])
        return [Recipe(run, [channels], partial(build, *edge)) for run, edge in zip(runs, edges)]

    def _closing_sum(self, node: Node, heads: Split) -> Recipe:
        """Adds up each device's own heads first, so that a norm over all heads exchanges one number for a token."""

        def build(x: Node) -> Node:
            counted = zeroed(x, splits.first_occurrences(heads.indices), trailing=x.ndim - 1 - node.dim)
            return b.all_reduce(node.replacing(x=counted), self.devices)

        return Recipe(None, [heads], build)

    def _mix(self, node: Node) -> Recipe:
        share = self.blocks.shares[node]
        type = type_of_part(node, share.result)
        return Recipe(share.result, list(share.inputs), lambda *inputs: Node(Op.MIX, inputs, type, share.layer))

    def _closing_product(self, node: Node) -> Recipe:
        """Plans a product whose first two inputs are a block's hidden units and the matrix that they meet."""
        x = node.input("x")
        indices = self.blocks.hidden_units(x)

        def build(x: Node, weight: Node, *others: Node) -> Node:
            x, weight = over_own_inputs(x, weight, indices, splits.first_occurrences(indices))
            return b.all_reduce(node.with_inputs((x, weight, *others)), self.devices)

        return Recipe(None, [Split.of(x.ndim - 1, indices), *[None] * (len(node.inputs) - 1)], build)

    def _is_embedding(self, node: Node) -> bool:
        if not node.is_lookup:
            return False
        table = node.input("x")
        if table.dynamic or table.ndim != 2:
            return False
        return table.shape[0] >= VOCABULARY_BLOCK * self.devices and table.shape[1] > 1

    def _embedding(self, node: Node) -> Recipe:
        """Gives each device a run of the table's rows. It looks up zeros for other ids, and the devices add up."""
        rows = Split.of(0, splits.evenly(node.input("x").shape[0], self.devices, VOCABULARY_BLOCK))

        def build(weight: Node, ids: Node) -> Node:
            if self.devices == 1:
                return b.take(weight, 0, ids)
            first_id = b.table(np.arange(self.devices)[:, None] * rows.size)
            local_ids = b.pointwise(Op.SUB, ids, first_id)
            clamped = b.pointwise(Op.MINIMUM, b.pointwise(Op.MAXIMUM, local_ids, 0), rows.size - 1)
            is_here = b.unsqueeze(b.pointwise(Op.EQ, local_ids, clamped), -1)
            return b.all_reduce(b.where(is_here, b.take(weight, 0, clamped), 0, weight.dtype), self.devices)

        return Recipe(None, [rows, None], build)
