"""Hands each mixing layer its state and the step's `Batch`, which turns a model of one sequence into a step of many."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count

import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.mixing import MixingLayer
from optimum_tpu.graph.ops import EXPERTS, Op
from optimum_tpu.graph.state import Retention, StateSpec

StateOf = Callable[[MixingLayer], StateSpec]
Arrays = tuple[Node, ...]  # of one state


@dataclass(frozen=True)
class State:
    spec: StateSpec
    users: list[Node]  # the first writes it, and all read it


def find_states(layers: Graph, state_of: StateOf) -> list[State]:
    """Lists the states that the graph needs. Layers that would store the same values share one."""
    states: dict[tuple, State] = {}
    for node in layers.find(Op.MIX):
        spec = state_of(node.settings)
        contents = tuple(map(node.input, node.settings.stored_inputs)) or node
        states.setdefault((contents, spec), State(spec, [])).users.append(node)
    return list(states.values())


def entry_bytes(states: list[State], retention: Retention) -> int:
    """Returns what one token or one sequence takes, on one device, in all the states of this retention."""
    return sum(state.spec.entry_bytes for state in states if state.spec.retention == retention)


def placeholders(states: list[State], pool_shapes: Mapping[Retention, tuple[int, ...]]) -> list[Arrays]:
    """Returns the inputs that hold each state. `pool_shapes` has the dimensions that precede an entry's."""
    names = (f"cache{index}" for index in count())

    def arrays(spec: StateSpec) -> Arrays:
        pool = pool_shapes[spec.retention]
        return tuple(b.placeholder(next(names), (*pool, *x.shape), x.dtype, per_device=True) for x in spec.arrays)

    return [arrays(state.spec) for state in states]


def with_state(layers: Graph, state_of: StateOf, before: list[Arrays], batch: Batch) -> tuple[Node, list[Arrays]]:
    """Returns the hidden states, and the states `before` as this step leaves them."""
    states = find_states(layers, state_of)
    state_index = {node: index for index, state in enumerate(states) for node in state.users}
    after = list(before)
    is_real = b.unsqueeze(real_tokens(batch), 1)
    routes: dict[Node, Node] = {}

    def mix(node: Node, inputs: list[Node]) -> Node:
        index = state_index[node]
        layer = replace(node.settings, writes=node is states[index].users[0])
        result, written = b.mix_with_state(layer, inputs, node.type, after[index], batch)
        if layer.writes:
            after[index] = written
        return result

    def route_padding_nowhere(node: Node) -> Node:
        ids = node.input("ids")
        if ids not in routes:
            routes[ids] = b.where(is_real, ids, node.settings.count, torch.int32)
        return node.replacing(ids=routes[ids])

    new = {node: node for node in layers.inputs}
    for node in layers.body:
        inputs = [new[x] for x in node.inputs]
        if node.op is Op.MIX:
            new[node] = mix(node, inputs)
        elif node.op in EXPERTS:
            new[node] = route_padding_nowhere(node.with_inputs(inputs))
        else:
            new[node] = node.with_inputs(inputs)
    (hidden,) = layers.outputs
    return new[hidden], after


def real_tokens(batch: Batch) -> Node:
    """Returns `[T]`, which is False for padding."""
    (tokens,) = batch.positions.shape
    (sequences,) = batch.lengths.shape
    real_count = b.narrow(batch.starts, 0, sequences, sequences + 1)
    return b.pointwise(Op.LT, b.arange(tokens), real_count)
