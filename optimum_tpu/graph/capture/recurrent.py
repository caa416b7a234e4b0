"""Stand-ins for short convolutions and linear recurrences.

Every modeling file that has such a layer defines its function under the same name, and with the same meaning. A layer
that goes another way is traced as it is written, and so refused for mixing tokens.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.capture import markers


def _history(x: Tensor, size: int, dilation: int = 1) -> tuple[Tensor, ...]:
    """Returns `size` float32 tensors `[T, channels]` for x `[1, channels, T]`, from the oldest rows to its own."""
    rows = x[0].T
    return markers.history(rows, size, dilation).float().unbind(1) if size > 1 else (rows.float(),)


def _convolution(
    hidden_states: Tensor,  # [1, channels, T]
    weight: Tensor,  # [channels, size]
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor:
    rows = _history(hidden_states.to(weight.dtype), weight.shape[1], dilation)
    first, *others = (row * tap for row, tap in zip(rows, weight.unbind(1)))
    y = sum(others, first if bias is None else first + bias).to(weight.dtype)
    if activation is not None:
        y = ACT2FN[activation](y)
    return y.to(hidden_states.dtype).T[None]


def _refuse_state(initial_state: Tensor | None, returns_state: bool) -> None:
    if initial_state is not None or returns_state:
        raise UnsupportedError("a recurrence is handed a state, or asked for one, outside the cache")


def _delta_rule(
    query: Tensor,  # [1, T, key_heads, key_size], and likewise key
    key: Tensor,
    value: Tensor,  # [1, T, heads, value_size]
    g: Tensor,  # [1, T, heads], or with a last dimension of key_size
    beta: Tensor,  # [1, T, heads]
    chunk_size: int | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, None]:
    _refuse_state(initial_state, output_final_state)
    q, k, v, log_decay, beta = (x[0].float() for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    if log_decay.ndim == 2:
        log_decay = log_decay[..., None]
    y = markers.recurrence(q * q.shape[-1] ** -0.5, k, v, log_decay, beta[..., None], value.dtype)
    return y[None].to(query.dtype), None


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    """Returns Mamba's Δ in float32, as its authors' kernels compute it."""
    steps = dt.float() if bias is None else dt.float() + bias
    return functional.softplus(steps) if softplus else steps


def _mamba_2(
    hidden_states: Tensor,  # [1, T, heads, value_size]
    dt: Tensor,  # [1, T, heads]
    A: Tensor,  # [heads], and likewise D and dt_bias
    B: Tensor,  # [1, T, key_heads, key_size], and likewise C
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Tensor:
    _refuse_state(initial_states, return_final_states)
    x = hidden_states[0].float()
    steps = _step_sizes(dt[0], dt_bias, dt_softplus).clamp(*dt_limit)[..., None]
    y = markers.recurrence(C[0].float(), B[0].float(), x * steps, steps * A[:, None], None, hidden_states.dtype)
    return (y if D is None else y + D[:, None] * x)[None]


def _mamba_1(
    hidden_states: Tensor,  # [1, channels, T], and likewise dt and z
    dt: Tensor,
    A: Tensor,  # [channels, key_size]
    B: Tensor,  # [1, key_size, T], and likewise C
    C: Tensor,
    D: Tensor | None = None,  # [channels], and likewise delta_bias
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Tensor:
    _refuse_state(None, return_last_state)
    x, k, q = (tensor[0].T.float() for tensor in (hidden_states, B, C))
    y = markers.selective_scan(q, k, x, _step_sizes(dt[0].T, delta_bias, delta_softplus), A.float().T)
    if D is not None:
        y = y + D * x
    if z is not None:
        y = y * functional.silu(z[0].T)
    return y.T[None].to(hidden_states.dtype if D is None else torch.promote_types(hidden_states.dtype, D.dtype))


def _no_padding(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None) -> None:
    """Stands in for the mask that clears padding, of which a traced sequence has none."""


STAND_INS: dict[str, Callable] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_2,
    "mamba_selective_scan": _mamba_1,
    "create_recurrent_attention_mask": _no_padding,
}
