"""Turns the model's graph into the program of one device among several (tensor parallelism).

The plan follows from the graph alone. Attention wants its own heads; a product that closes a block wants its own
share of the block's hidden units; the result wants its own share of the vocabulary. Those wishes travel backwards
through every operator that is independent along the wished-for dimension, until they reach weights. Anything else
is computed whole and then cut, so an unusual layer costs speed, never correctness.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch

from optimum_tpu.graph import axes, splits
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import ELEMENTWISE, Graph, Node
from optimum_tpu.graph.splits import VOCABULARY_BLOCK, ExpertPlan, Split

Part = Split | None  # None is the whole tensor


@dataclass(frozen=True)
class _Recipe:
    """How a device computes one part of a node, from these parts of its inputs."""

    gives: Part
    needs: list[Part]
    build: Callable[..., Node]


def shard(graph: Graph, devices: int) -> Graph:
    """Each device's output is its own run of the vocabulary, padded at the end."""
    (logits,) = graph.outputs
    vocabulary = Split.of(1, splits.evenly(logits.shape[1], devices, VOCABULARY_BLOCK))
    planner = _Planner(graph, devices)
    wanted: dict[Node, dict[Part, None]] = defaultdict(dict, {logits: {vocabulary: None}})
    recipes: dict[Node, list[_Recipe]] = {}
    for node in reversed(graph.body):
        recipes[node] = planner.recipes(node, list(wanted[node]))
        for recipe in recipes[node]:
            for x, part in zip(node.inputs, recipe.needs, strict=True):
                wanted[x][part] = None

    built: dict[Node, dict[Part, Node]] = {node: {None: node} for node in graph.inputs}

    def get(node: Node, part: Part) -> Node:
        parts = built[node]
        if part not in parts and None not in parts:
            split, local = next(iter(parts.items()))
            assert split
            parts[None] = _join(local, split, node.shape[split.dim], devices)
        if part and part not in parts:
            parts[part] = _cut(parts[None], part.dim, part.indices)
        return parts[part]

    for node in graph.body:
        built[node] = {r.gives: r.build(*map(get, node.inputs, r.needs)) for r in recipes[node]}
    return Graph(graph.inputs, (get(logits, vocabulary),)).deduplicated()


def _cut(x: Node, dim: int, indices: np.ndarray) -> Node:
    if len(indices) == 1 and np.array_equal(indices[0], np.arange(x.shape[dim])):
        return x
    return b.take(x, dim, b.table(indices))


def _join(local: Node, split: Split, size: int, devices: int) -> Node:
    gathered = b.all_gather(local, split.dim, devices)
    order = np.unique(split.indices, return_index=True)[1]
    if np.array_equal(order, np.arange(size)):
        return b.narrow(gathered, split.dim, 0, size)
    return b.take(
        gathered, split.dim, Node("constant", (), (size,), torch.int32, None, {"values": tuple(order.tolist())})
    )


def _zeroed(weight: Node, counted: np.ndarray, trailing: int = 0) -> Node:
    """Clears the repeated indices of the dimension that has `trailing` others after it."""
    if counted.all():
        return weight
    keep = b.cast(b.table(counted.reshape(*counted.shape, *[1] * trailing)), torch.bool)
    return b.where(keep, weight, 0, weight.dtype)


def _is_narrow(weight: Node) -> bool:
    return weight.shape[0] <= 1024 and weight.shape[0] * 8 <= weight.shape[1]


class _Planner:
    def __init__(self, graph: Graph, devices: int) -> None:
        self.devices = devices
        # The nodes inside a block, between a widening product or attention and the product that closes it; each with
        # the heads that it is made of, if any.
        self.inside: dict[Node, Node | None] = {}
        for node in graph.body:
            if node.op == "attention":
                self.inside[node] = node
            elif node.op == "linear":
                if node.dynamic and node.inputs[0] not in self.inside:
                    self.inside[node] = None
            elif node.op in ELEMENTWISE or node.op in ("reshape", "permute", "slice", "cat"):
                large = [
                    x for x in node.inputs if x.dynamic and (node.op == "cat" or prod(x.shape) >= prod(node.shape))
                ]
                if large and all(x in self.inside for x in large):
                    self.inside[node] = next(filter(None, (self.inside[x] for x in large)), None)

    def recipes(self, node: Node, parts: list[Part]) -> list[_Recipe]:
        if not node.dynamic:  # computed and cut at load
            return [self._whole(node)]
        if node.op == "attention":
            return [self._attention(node)]
        if node.op in ("dispatch", "grouped_linear", "combine"):
            return self._experts(node, parts)
        if None in parts and self._is_embedding(node):
            return [self._embedding(node)]
        if node.op == "linear" and None in parts and not node.inputs[1].dynamic:
            if node.inputs[0] in self.inside:
                return [self._closing_linear(node)]
            if not _is_narrow(node.inputs[1]):  # a narrow product is cheaper repeated than gathered
                parts = [Split.of(node.ndim - 1, splits.evenly(node.shape[-1], self.devices))]
        recipes = [part and self._part(node, part) for part in parts]
        return [r for r in recipes if r] if all(recipes) else [self._whole(node)]

    def _whole(self, node: Node) -> _Recipe:
        return _Recipe(None, [None] * len(node.inputs), lambda *inputs: node.with_inputs(inputs))

    def _part(self, node: Node, part: Split) -> _Recipe | None:
        needs: list[Part]
        if node.op == "slice" and part.dim == node.attrs["dim"]:  # this is what takes a fused projection apart
            return _Recipe(
                part, [Split.of(part.dim, node.attrs["start"] + part.indices * node.attrs["step"])], lambda x: x
            )
        if node.op == "reshape" and (found := axes.reshaped_part(node, part.dim, part.indices)):
            needs = [Split.of(*found)]
        elif (dims := axes.input_dims(node, part.dim)) is not None:
            needs = [None if dim is None else Split(dim, part.table) for dim in dims]
        else:
            return None
        return _Recipe(
            part, needs, lambda *inputs: replace(node, inputs=inputs, shape=node.resized(part.dim, part.size))
        )

    def _heads(self, attention: Node) -> tuple[np.ndarray, np.ndarray]:
        return splits.heads(attention.shape[1], attention.inputs[1].shape[1], self.devices)

    def _attention(self, node: Node) -> _Recipe:
        queries, keys = self._heads(node)
        part = Split.of(1, queries)
        needs: list[Part] = [part, Split.of(1, keys), Split.of(1, keys), Split.of(0, queries)]
        shape = node.resized(1, part.size)
        return _Recipe(part, needs[: len(node.inputs)], lambda *inputs: replace(node, inputs=inputs, shape=shape))

    def _closing_linear(self, node: Node) -> _Recipe:
        x = node.inputs[0]
        width, attention = x.shape[-1], self.inside[x]
        if attention and width % attention.shape[1] == 0:
            each = width // attention.shape[1]
            indices = (self._heads(attention)[0][..., None] * each + np.arange(each)).reshape(self.devices, -1)
        else:
            indices = splits.evenly(width, self.devices)

        def build(x: Node, weight: Node) -> Node:
            return b.all_reduce(node.with_inputs((x, _zeroed(weight, splits.first_occurrences(indices)))), self.devices)

        return _Recipe(None, [Split.of(x.ndim - 1, indices), Split.of(1, indices)], build)

    def _is_embedding(self, node: Node) -> bool:
        if node.op != "take" or node.attrs["dim"] or (table := node.inputs[0]).dynamic or table.ndim != 2:
            return False
        return table.shape[0] >= VOCABULARY_BLOCK * self.devices and table.shape[1] > 1

    def _embedding(self, node: Node) -> _Recipe:
        rows = Split.of(0, splits.evenly(node.inputs[0].shape[0], self.devices, VOCABULARY_BLOCK))

        def build(weight: Node, ids: Node) -> Node:
            if self.devices == 1:
                return b.take(weight, 0, ids)
            local = b.pointwise("sub", ids, b.table(np.arange(self.devices)[:, None] * rows.size))
            clamped = b.pointwise("minimum", b.pointwise("maximum", local, 0), rows.size - 1)
            here = b.unsqueeze(b.pointwise("eq", local, clamped), -1)
            return b.all_reduce(b.where(here, b.take(weight, 0, clamped), 0, weight.dtype), self.devices)

        return _Recipe(None, [rows, None], build)

    def _experts(self, node: Node, parts: list[Part]) -> list[_Recipe]:
        """Between `dispatch` and `combine` a device holds only its own experts' rows, and only partial sums."""
        plan = ExpertPlan.of(node.attrs["experts"], node.attrs["width"], self.devices)

        def local(part: Part, *inputs: Node) -> Node:
            *others, ids = inputs
            ids = ids if len(plan.experts) == 1 else b.take(b.table(plan.local_ids), 0, ids)
            if node.op == "grouped_linear":
                others[1] = _cut(others[1], 0, plan.experts)
            shape = node.resized(1, part.size) if part else node.shape
            attrs = {"experts": plan.experts.shape[1], "share": ids.shape[1] / node.attrs["experts"]}
            return replace(node, inputs=(*others, ids), shape=shape, attrs=attrs)

        if node.op == "combine":
            return [_Recipe(None, [None] * 3, lambda *inputs: b.all_reduce(local(None, *inputs), self.devices))]
        if node.attrs.get("down"):
            needs: list[Part] = [Split.of(1, plan.width), Split.of(1, plan.width), None]
            return [_Recipe(None, needs, lambda rows, w, ids: local(None, rows, _zeroed(w, plan.counted, 1), ids))]

        def recipe(part: Part) -> _Recipe:
            columns = part and Split(2, part.table)
            needs = [columns, None] if node.op == "dispatch" else [None, columns, None]
            return _Recipe(part, needs, lambda *inputs: local(part, *inputs))

        return [recipe(part) for part in ([None] if None in parts else parts)]
