"""Captures a transformers model as a graph from tokens and positions to logits, or says why it cannot be run."""

from typing import Any

import torch
from torch import Tensor, nn

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import axes
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture import rotary
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.ir import Graph, Node


def capture(module: Any) -> Graph:
    """`module` has the stand-ins of `layers.py`, and needs no weights. The graph maps two `[T]` to `[T, vocabulary]`.

    What is traced is the plain forward pass over one whole sequence. Where that numbers its tokens, the graph reads
    their positions; and nothing else may tell one token from another. So any tokens can share a step.
    """
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    weights = [
        Node("weight", (), tuple(x.shape), x.dtype, None, {"name": name, "trained": isinstance(x, nn.Parameter)})
        for name, x in tensors.items()
    ]
    tokens, positions = (Node("input", (), (1,), torch.int32, 0, {"name": name}) for name in ("tokens", "positions"))

    def forward(ids: Tensor, *values: Tensor) -> Tensor:
        ids = ids.long().unsqueeze(0)
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
        return torch.func.functional_call(module, dict(zip(tensors, values)), (), arguments).logits[0]

    def settle(node: Node) -> Node:
        if node.op == "weight" and node.dtype == torch.int64:
            return b.like(node, "weight", dtype=torch.int32, **node.attrs)
        if not axes.counts_tokens(node):
            return node
        if node.op == "arange":
            return positions
        spread = b.reshape(b.pointwise("add", positions, 1, dtype=node.dtype), [1] * node.ndim, node.token_dim)
        return b.expand(spread, node.shape, node.token_dim)

    refusal = f"{type(module).__name__} cannot be run correctly"
    try:
        with rotary.pinned(module):
            traced = trace(forward, [tokens, *weights])
    except Exception as error:
        raise UnsupportedError(f"{refusal}: {_obstacle(module, error)}") from error
    graph = Graph((tokens, positions), traced.outputs).rewrite(settle).deduplicated()
    if not any(node.op == "attention" for node in graph.nodes):
        raise UnsupportedError(f"{refusal}: it has no attention layer")
    return graph


def _obstacle(module: Any, error: Exception) -> str:
    """A layer with a state is named in place of the operator, on the way to it, at which tracing stopped."""
    stateful = [
        f"the convolution {name}" for name, x in module.get_decoder().named_modules() if isinstance(x, nn.Conv1d)
    ]
    kinds = getattr(module.config.get_text_config(), "layer_types", None) or ()
    stateful += [f"the linear attention of layer {i}" for i, kind in enumerate(kinds) if kind == "linear_attention"]
    if stateful:
        return f"{stateful[0]} carries a state from token to token, which the cache does not keep"
    if isinstance(error, UnsupportedError):
        return str(error)
    cause = str(error).strip().partition("\n")[0][:160]
    return f"{_layer_of(error)} cannot be traced ({type(error).__name__}: {cause})"


def _layer_of(error: Exception) -> str:
    name, step = "its forward pass", error.__traceback__
    while step:
        if isinstance(owner := step.tb_frame.f_locals.get("self"), nn.Module):
            name = type(owner).__name__
        step = step.tb_next
    return name
