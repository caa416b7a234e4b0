"""PyTorch operators that only mark a place in a trace. None has a body, and each has a rule that makes its node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture.aten import rule
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.recurrent import History, Recurrence, SelectiveScan
from optimum_tpu.graph.settings import Experts, Mask
from optimum_tpu.graph.sparse import Indexer
from optimum_tpu.graph.tensors import TensorType

_library = torch.library.Library("optimum_tpu", "DEF")


def marker(schema: str) -> Callable[[Callable[..., Tensor]], Any]:
    """Defines an operator from its schema. The decorated function names it, and gives the result's shape."""

    def define(shape: Callable[..., Tensor]) -> Any:
        name = _library.define(shape.__name__ + schema)
        torch.library.register_fake(f"optimum_tpu::{name}", shape, lib=_library)
        return getattr(torch.ops.optimum_tpu, name)

    return define


@marker("(Tensor x, Tensor weight) -> Tensor")
def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@rule("linear")
def _linear(out: TensorType, x: Node, weight: Node) -> Node:
    return b.linear(x, weight)


@marker("(Tensor empty, Tensor? blocks, int? window, int? chunk, str? problem) -> Tensor")
def mask(empty: Tensor, blocks: Tensor | None, window: int | None, chunk: int | None, problem: str | None) -> Tensor:
    """A causal mask `[1, 1, T, T]`, by description. Only `attention` may read it. `blocks` must all be -1: none.

    It has no rule, since its type would have two token dimensions: `translation.py` makes its node.
    """
    return torch.empty_like(empty)


@marker("(Tensor scores, int budget, int group_size) -> Tensor")
def best_keys(scores: Tensor, budget: int, group_size: int) -> Tensor:
    """Marks the end of an `Indexer` layer, whose scores `[T, T]` `sparse.py` follows."""
    return scores.new_empty(scores.shape[0], (budget + 1) * group_size - 1, dtype=torch.int32)


@marker("(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor mask, float scale, float? softcap) -> Tensor")
def attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """Marks an `Attention` layer, whose docstring has the shapes. The result is `[T, heads, value_size]`.

    The mask is made by `mask`, or is the indices of `best_keys`.
    """
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2])


@rule("attention")
def attention_node(
    out: TensorType,
    q: Node,
    k: Node,
    v: Node,
    sinks: Node | None,
    mask: Node,
    scale: float,
    softcap: float | None,
    slopes: Node | None = None,
) -> Node:
    """Makes the layer's node. Only attention that is written by hand has `slopes`, which `scores.py` finds."""
    indices = mask if isinstance(mask.settings, Indexer) else None
    if mask.op is not Op.MASK and not indices:
        raise UnsupportedError("attends with a mask of the model's own making")
    traits = Mask(window=None, chunk=None, problem=None) if indices else mask.settings
    if traits.problem:
        raise UnsupportedError(f"attends with {traits.problem}")
    if any(x.token_dim != 0 for x in (q, k, v)):
        raise UnsupportedError("attends to something other than the sequence's own tokens")
    layer = Attention(
        heads=q.shape[1],
        kv_heads=k.shape[1],
        key_size=k.shape[2],
        value_size=v.shape[2],
        dtype=q.dtype,
        scale=scale,
        softcap=softcap,
        window=traits.window,
        chunk=traits.chunk,
        sinks=sinks is not None,
        alibi=slopes is not None,
        selected=indices.shape[1] if indices else None,
    )
    inputs = [q, b.cast(k, q.dtype), b.cast(v, q.dtype)]
    inputs += [b.cast(x, torch.float32) for x in (sinks, slopes) if x is not None]
    if indices:
        inputs.append(indices)
    return Node(Op.MIX, tuple(inputs), out, layer)


@marker("(Tensor scores) -> Tensor")
def softmax_over_keys(scores: Tensor) -> Tensor:
    """Marks the softmax of attention that is written by hand, which `scores.py` follows."""
    return scores.new_empty(scores.shape)


class Slopes(NamedTuple):
    values: Node  # [heads]


@marker("(Tensor slopes) -> Tensor")
def alibi(slopes: Tensor) -> Tensor:
    """ALiBi's bias `[heads, 1, 1]`, by its slopes `[heads]`. It can only be added to attention's scores."""
    return slopes.new_empty(slopes.shape[0], 1, 1)


@rule("alibi")
def _alibi(out: TensorType, slopes: Node) -> Slopes:
    return Slopes(slopes)


@marker("(Tensor x, int size, int dilation) -> Tensor")
def history(x: Tensor, size: int, dilation: int) -> Tensor:
    """Marks a `History` layer."""
    return x.new_empty(x.shape[0], size, x.shape[1])


@rule("history")
def _history(out: TensorType, x: Node, size: int, dilation: int) -> Node:
    return Node(Op.MIX, (x,), out, History(x.shape[1], size, dilation, x.dtype))


@marker("(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor? beta, ScalarType dtype) -> Tensor")
def recurrence(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Marks a `Recurrence` layer. With `beta`, it follows the delta rule."""
    return v.new_empty(v.shape)


@rule("recurrence")
def _recurrence(
    out: TensorType, q: Node, k: Node, v: Node, log_decay: Node, beta: Node | None, dtype: torch.dtype
) -> Node:
    layer = Recurrence(
        heads=v.shape[1],
        key_heads=k.shape[1],
        key_size=k.shape[2],
        value_size=v.shape[2],
        decay_size=log_decay.shape[2],
        delta_rule=beta is not None,
        dtype=dtype,
    )
    return Node(Op.MIX, tuple(x for x in (q, k, v, log_decay, beta) if x is not None), out, layer)


@marker("(Tensor q, Tensor k, Tensor v, Tensor step, Tensor rate) -> Tensor")
def selective_scan(q: Tensor, k: Tensor, v: Tensor, step: Tensor, rate: Tensor) -> Tensor:
    """Marks a `SelectiveScan` layer."""
    return v.new_empty(v.shape)


@rule("selective_scan")
def _selective_scan(out: TensorType, q: Node, k: Node, v: Node, step: Node, rate: Node) -> Node:
    return Node(Op.MIX, (q, k, v, step, rate), out, SelectiveScan(channels=v.shape[1], key_size=k.shape[1]))


@marker("(Tensor x, Tensor ids, int experts, int width) -> Tensor")
def dispatch(x: Tensor, ids: Tensor, experts: int, width: int) -> Tensor:
    """Turns x `[T, k, F]` into rows `[T * k, F]`, in a stable order by their experts, ids `[T, k]`.

    An id equal to `experts` means another device's: its rows come last, hold anything, and `combine` leaves them out.
    """
    return x.new_empty(x.shape[0] * x.shape[1], x.shape[2])


@rule("dispatch")
def _dispatch(out: TensorType, x: Node, ids: Node, experts: int, width: int) -> Node:
    return Node(Op.DISPATCH, (x, ids), out, Experts(experts, width))


@marker("(Tensor rows, Tensor weight, Tensor ids, int experts, int width, bool down) -> Tensor")
def grouped_linear(rows: Tensor, weight: Tensor, ids: Tensor, experts: int, width: int, down: bool) -> Tensor:
    """Multiplies each dispatched row by its expert's matrix in weight `[experts, in, out]`."""
    return rows.new_empty(rows.shape[0], weight.shape[2])


@rule("grouped_linear")
def _grouped_linear(out: TensorType, rows: Node, weight: Node, ids: Node, experts: int, width: int, down: bool) -> Node:
    return Node(Op.GROUPED_LINEAR, (rows, b.cast(weight, rows.dtype), ids), out, Experts(experts, width, down))


@marker("(Tensor rows, Tensor gates, Tensor ids, int experts, int width) -> Tensor")
def combine(rows: Tensor, gates: Tensor, ids: Tensor, experts: int, width: int) -> Tensor:
    """Undoes `dispatch`, and sums each token's rows with the factors gates `[T, k]`: `[T, F]`."""
    return rows.new_empty(ids.shape[0], rows.shape[1])


@rule("combine")
def _combine(out: TensorType, rows: Node, gates: Node, ids: Node, experts: int, width: int) -> Node:
    return Node(Op.COMBINE, (rows, gates, ids), out, Experts(experts, width))


@marker("(Tensor x, int dim, int devices) -> Tensor")
def all_gather(x: Tensor, dim: int, devices: int) -> Tensor:
    return torch.cat([x] * devices, dim)


@rule("all_gather")
def _all_gather(out: TensorType, x: Node, dim: int, devices: int) -> Node:
    return b.all_gather(x, dim, devices)


@marker("(Tensor x, int devices) -> Tensor")
def all_to_all(x: Tensor, devices: int) -> Tensor:
    return x.new_empty(x.shape[0] // devices, x.shape[1] * devices)


@rule("all_to_all")
def _all_to_all(out: TensorType, x: Node, devices: int) -> Node:
    return x if devices == 1 else Node(Op.ALL_TO_ALL, (x,), out)
