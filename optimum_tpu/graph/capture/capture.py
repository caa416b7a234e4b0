"""Captures a transformers model as a graph from tokens and positions to logits, or says why it cannot be run."""

from typing import Any

import torch
from torch import Tensor, nn

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import axes
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture import recurrent, rotary, seams, sparse
from optimum_tpu.graph.capture.embeddings import either_input
from optimum_tpu.graph.capture.refusals import refusal
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.settings import Weight
from optimum_tpu.graph.tensors import TensorType
from optimum_tpu.graph.variants import PLAIN, Taps, Variant


def capture(module: Any, length: int = 0, variant: Variant = PLAIN) -> Graph:
    """Returns the graph of a skeleton, from tokens and positions `[T]` to logits `[T, vocabulary]` and any taps.

    What is traced is the plain forward pass over one whole sequence. Where that numbers its tokens, the graph reads
    their positions; and nothing else may tell one token from another. So any tokens can share a step.
    Where RoPE's angles depend on a sequence's length, they are those for `length`.
    """
    graph = _traced(module, length, b.placeholder("tokens", (1,), torch.int32, token_dim=0), variant.taps)
    if not graph.find(Op.MIX):
        raise refusal(module, UnsupportedError("it has no layer in which tokens meet"))
    if not variant.takes_embeddings:
        return graph
    table = module.get_input_embeddings().weight
    embeddings = b.placeholder("embeddings", (1, table.shape[1]), table.dtype, token_dim=0)
    return either_input(graph, _traced(module, length, embeddings, variant.taps))


def _traced(module: Any, length: int, given: Node, taps: Taps | None) -> Graph:
    """Traces the forward pass from `given`, which is ids `[T]` or embeddings `[T, H]`."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    weights = [_weight(name, x) for name, x in tensors.items()]
    positions = b.placeholder("positions", (1,), torch.int32, token_dim=0)
    embedding_weight = module.get_input_embeddings().weight if taps == "table" else None

    def forward(x: Tensor, *values: Tensor) -> list[Tensor]:
        arguments = _arguments(x.unsqueeze(0), taps)
        own_types = {name: value.to(tensor.dtype) for (name, tensor), value in zip(tensors.items(), values)}
        output = torch.func.functional_call(module, own_types, (), arguments)
        match taps:
            case "last":
                tapped = output.hidden_states[-1:]
            case "all":
                tapped = output.hidden_states
            case "table":
                table = next(own_types[name] for name, tensor in tensors.items() if tensor is embedding_weight)
                tapped = [nn.functional.embedding(arguments["input_ids"], table)]
            case None:
                tapped = []
        if any(tap.shape[0] != 1 for tap in tapped):
            raise UnsupportedError("its hidden states are stacked, and do not begin with the batch")
        return [output.logits[0], *(tap[0] for tap in tapped)]

    try:
        with rotary.pinned(module, length), seams.swapped(module, recurrent.STAND_INS | sparse.STAND_INS):
            traced = trace(forward, [given, *weights])
    except Exception as error:
        raise refusal(module, error) from error
    graph = Graph((given, positions), traced.outputs)
    return graph.rewrite(lambda node: _read_positions(node, positions)).deduplicated()


def _arguments(x: Tensor, taps: Taps | None) -> dict[str, Any]:
    """Returns the arguments of a plain forward pass over ids `[1, T]` or embeddings `[1, T, H]`."""
    arguments: dict[str, Any] = {"inputs_embeds": x} if x.is_floating_point() else {"input_ids": x.long()}
    arguments["attention_mask"] = x.new_ones(x.shape[:2], dtype=torch.long)
    if taps in ("last", "all"):
        arguments["output_hidden_states"] = True
    return arguments | {"use_cache": False, "return_dict": True}


def _weight(name: str, x: Tensor) -> Node:
    dtype = torch.int32 if x.dtype == torch.int64 else x.dtype  # a TPU has no 64-bit arithmetic
    return Node(Op.WEIGHT, (), TensorType(tuple(x.shape), dtype), Weight(name, trained=isinstance(x, nn.Parameter)))


def _read_positions(node: Node, positions: Node) -> Node:
    """Replaces a node that numbers the tokens of one sequence by what their positions give."""
    if not axes.counts_tokens(node):
        return node
    if node.op is Op.ARANGE:
        return positions
    counts = b.pointwise(Op.ADD, positions, 1, dtype=node.dtype)  # a running sum of ones starts at 1
    return b.expand(b.reshape(counts, [1] * node.ndim, node.token_dim), node.shape, node.token_dim)
