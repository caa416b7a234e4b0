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
from optimum_tpu.graph.passes.layout import Layout, Store
from optimum_tpu.graph.retention import AllTokens
from optimum_tpu.graph.state import StateSpec

StateOf = Callable[[MixingLayer], StateSpec]
Arrays = tuple[Node, ...]
Stores = dict[Store, Arrays]


@dataclass
class State:
    spec: StateSpec
    users: list[Node]  # the first writes it, and all read it


def find_states(layers: Graph, state_of: StateOf) -> list[State]:
    """Lists the states that the graph needs. Layers that would store the same values share one."""
    states: dict[tuple, State] = {}
    for node in layers.find(Op.MIX):
        spec = state_of(node.settings)
        contents = tuple(map(node.input, node.settings.stored_inputs)) or node
        state = states.setdefault((contents, spec.entry), State(spec, []))
        state.users.append(node)
        if spec.retention != state.spec.retention:
            state.spec = replace(spec, retention=AllTokens())
    return list(states.values())


def find_layout(layers: Graph, state_of: StateOf) -> Layout:
    return Layout.of([state.spec for state in find_states(layers, state_of)])


def placeholders(layout: Layout, pool_shapes: Mapping[int | None, tuple[int, ...]]) -> Stores:
    """Returns the inputs that hold the states. `pool_shapes` has the dimensions that precede an entry's."""
    names = (f"cache{index}" for index in count())

    def arrays(store: Store) -> Arrays:
        pool = pool_shapes[store.pool]
        specs = store.entry.arrays
        return tuple(b.placeholder(next(names), (*pool, *x.shape), x.dtype, per_device=True) for x in specs)

    return {store: arrays(store) for store in layout.stores}


def with_state(layers: Graph, state_of: StateOf, before: Stores, batches: list[Batch]) -> tuple[Arrays, Stores]:
    """Returns the outputs, and the arrays `before` as this step leaves them. Each table has its own batch."""
    states = find_states(layers, state_of)
    layout = Layout.of([state.spec for state in states])
    places = {node: place for state, place in zip(states, layout.places) for node in state.users}
    writers = {state.users[0] for state in states}
    after = dict(before)
    is_real = b.unsqueeze(real_tokens(batches[0]), 1)
    routes: dict[Node, Node] = {}

    def mix(node: Node, inputs: list[Node]) -> Node:
        store, table = places[node]
        layer = replace(node.settings, writes=node in writers)
        result, written = b.mix_with_state(layer, inputs, node.type, after[store], batches[table])
        if layer.writes:
            after[store] = written
        return result

    def route_padding_nowhere(node: Node) -> Node:
        ids = node.input("ids")
        if ids not in routes:
            nowhere = node.settings.count if node.op in EXPERTS else node.settings.experts
            routes[ids] = b.where(is_real, ids, nowhere, torch.int32)
        return node.replacing(ids=routes[ids])

    new = {node: node for node in layers.inputs}
    for node in layers.body:
        inputs = [new[x] for x in node.inputs]
        if node.op is Op.MIX:
            new[node] = mix(node, inputs)
        elif "ids" in node.input_names:
            new[node] = route_padding_nowhere(node.with_inputs(inputs))
        else:
            new[node] = node.with_inputs(inputs)
    return tuple(new[x] for x in layers.outputs), after


def real_tokens(batch: Batch) -> Node:
    """Returns `[T]`, which is False for padding."""
    (tokens,) = batch.positions.shape
    (sequences,) = batch.lengths.shape
    real_count = b.narrow(batch.starts, 0, sequences, sequences + 1)
    return b.pointwise(Op.LT, b.arange(tokens), real_count)
