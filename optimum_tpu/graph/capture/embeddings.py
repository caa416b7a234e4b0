"""Lets a step mix tokens that are given by id with tokens that are given by embedding."""

import torch

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op


def either_input(from_ids: Graph, from_embeddings: Graph) -> Graph:
    """Joins two captures of one model. The result also takes embeddings `[T, H]`, and which tokens have one, `[T]`."""
    given, _ = from_embeddings.inputs
    is_given = b.placeholder("is_embedded", (1,), torch.bool, token_dim=0)

    def either(looked_up: Node) -> Node:
        condition = b.reshape(is_given, [1] * looked_up.ndim, looked_up.token_dim)
        return b.where(condition, b.reshape(given, looked_up.shape, looked_up.token_dim), looked_up, looked_up.dtype)

    replaced = _counterparts(from_ids, from_embeddings)
    outputs = Graph(replaced, from_ids.outputs).applied(*map(either, replaced))
    return Graph((*from_ids.inputs, given, is_given), outputs)


def _counterparts(from_ids: Graph, from_embeddings: Graph) -> tuple[Node, ...]:
    """Returns the nodes in whose place the second graph reads its embeddings. The two must agree in all else."""
    given, _ = from_embeddings.inputs
    found = []
    pairs = list(zip(from_ids.outputs, from_embeddings.outputs))
    seen = set(pairs)
    while pairs:
        ours, theirs = pairs.pop()
        is_given = theirs is given or (theirs.op is Op.RESHAPE and theirs.input("x") is given)
        if is_given and ours.type == theirs.type:
            found.append(ours)
        elif _describe(ours) == _describe(theirs):
            new_pairs = [pair for pair in dict.fromkeys(zip(ours.inputs, theirs.inputs)) if pair not in seen]
            seen.update(new_pairs)
            pairs += new_pairs
        else:
            raise UnsupportedError("it computes in another way from them than from token ids")
    return tuple(dict.fromkeys(found))


def _describe(node: Node) -> tuple:
    return node.op, node.type, node.settings, len(node.inputs)
