"""Lets a step mix tokens that are given by id with tokens that are given by embedding."""

import torch

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node


def either_input(from_ids: Graph, from_embeddings: Graph) -> Graph:
    """Joins two captures of one model. The result also takes embeddings `[T, H]`, and which tokens have one, `[T]`."""
    given, _ = from_embeddings.inputs
    looked_up = _counterpart(from_ids, from_embeddings)
    is_given = b.placeholder("is_embedded", (1,), torch.bool, token_dim=0)
    condition = b.reshape(is_given, [1] * looked_up.ndim, looked_up.token_dim)
    chosen = b.where(condition, b.reshape(given, looked_up.shape, looked_up.token_dim), looked_up, looked_up.dtype)
    outputs = Graph((looked_up,), from_ids.outputs).applied(chosen)
    return Graph((*from_ids.inputs, given, is_given), outputs)


def _counterpart(from_ids: Graph, from_embeddings: Graph) -> Node:
    """Returns the node in whose place the second graph reads its embeddings. The two must agree in all else."""
    given, _ = from_embeddings.inputs
    as_read = b.unsqueeze(given, 0)
    found = set()
    pairs = list(zip(from_ids.outputs, from_embeddings.outputs))
    seen = set(pairs)
    while pairs:
        ours, theirs = pairs.pop()
        if theirs.inputs == (given,) and theirs.type == ours.type == as_read.type:
            found.add(ours)
        elif _describe(ours) == _describe(theirs):
            new_pairs = set(zip(ours.inputs, theirs.inputs)) - seen
            seen |= new_pairs
            pairs += new_pairs
        else:
            raise _refusal()
    if len(found) != 1:
        raise _refusal()
    return found.pop()


def _describe(node: Node) -> tuple:
    return node.op, node.type, node.settings, len(node.inputs)


def _refusal() -> UnsupportedError:
    return UnsupportedError("its layers read the token ids too, and not only their embeddings")
