"""PyTorch operators that only mark a place in a trace. Each becomes the node of the same name; none has a body."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("optimum_tpu", "DEF")


def _marker(schema: str) -> Callable[[Callable[..., Tensor]], Any]:
    """Defines an operator from its schema. The decorated function gives the result's shape."""

    def define(shape: Callable[..., Tensor]) -> Any:
        name = _library.define(shape.__name__ + schema)
        torch.library.register_fake(f"optimum_tpu::{name}", shape, lib=_library)
        return getattr(torch.ops.optimum_tpu, name)

    return define


@_marker("(Tensor x, Tensor weight) -> Tensor")
def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@_marker("(Tensor empty, Tensor? blocks, int? window, int? chunk, str? problem) -> Tensor")
def mask(empty: Tensor, blocks: Tensor | None, window: int | None, chunk: int | None, problem: str | None) -> Tensor:
    """A causal mask `[1, 1, T, T]`, by description. Only `attention` may read it. `blocks` must all be -1: none."""
    return torch.empty_like(empty)


@_marker("(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor mask, float scale, float? softcap) -> Tensor")
def attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """q `[T, heads, D]`, k `[T, kv_heads, D]`, v `[T, kv_heads, Dv]` and sinks `[heads]` give `[T, heads, Dv]`."""
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2])


@_marker("(Tensor x, Tensor ids, int experts, int width) -> Tensor")
def dispatch(x: Tensor, ids: Tensor, experts: int, width: int) -> Tensor:
    """x `[T, k, F]` to rows `[T * k, F]`, in a stable order by their experts, ids `[T, k]`.

    An id equal to `experts` means another device's: its rows come last, hold anything, and `combine` leaves them out.
    `width` is the size of an expert's hidden layer, from which the sharding plan follows.
    """
    return x.new_empty(x.shape[0] * x.shape[1], x.shape[2])


@_marker("(Tensor rows, Tensor weight, Tensor ids, int experts, int width, bool down) -> Tensor")
def grouped_linear(rows: Tensor, weight: Tensor, ids: Tensor, experts: int, width: int, down: bool) -> Tensor:
    """Multiplies each dispatched row by its expert's matrix in weight `[experts, in, out]`."""
    return rows.new_empty(rows.shape[0], weight.shape[2])


@_marker("(Tensor rows, Tensor gates, Tensor ids, int experts, int width) -> Tensor")
def combine(rows: Tensor, gates: Tensor, ids: Tensor, experts: int, width: int) -> Tensor:
    """Undoes `dispatch`, and sums each token's rows with the weights gates `[T, k]`: `[T, F]`."""
    return rows.new_empty(ids.shape[0], rows.shape[1])


@_marker("(Tensor x, int dim, int devices) -> Tensor")
def all_gather(x: Tensor, dim: int, devices: int) -> Tensor:
    return torch.cat([x] * devices, dim)


@_marker("(Tensor x, int devices) -> Tensor")
def all_to_all(x: Tensor, devices: int) -> Tensor:
    return x.new_empty(x.shape[0] // devices, x.shape[1] * devices)
