"""Stand-ins for attention, its masks and experts, plugged in through transformers' own interfaces."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.capture import markers

NAME = "optimum_tpu"
# Tensors that models hand to every attention function, and that eager attention does not read either.
_UNREAD = frozenset({"position_ids", "cache_position", "input_ids"})


def _read_mask(function: Callable) -> dict[str, Any]:
    """transformers composes a mask from closures. Only those that the kernels apply are understood."""
    kind = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    if kind == "causal_mask_function":
        return {"causal": True}
    if kind not in ("and_masks", "or_masks", "sliding_window_overlay", "chunked_overlay", "blockwise_overlay"):
        return {"problem": f"a mask built with `{kind}`"}
    captured = inspect.getclosurevars(function).nonlocals
    if kind == "blockwise_overlay":  # lets the tokens of an image see each other
        return {"blocks": captured["block_sequence_ids"]}
    if kind == "sliding_window_overlay":
        return {"window": captured["sliding_window"]}
    if kind == "chunked_overlay":
        return {"chunk": captured["chunk_size"]}
    parts = [_read_mask(part) for part in captured["mask_functions"]]
    if [part.keys() == {"blocks"} for part in parts] != ([False, True] if kind == "or_masks" else [False] * len(parts)):
        return {"problem": f"a mask built with `{kind}`"}
    merged: dict[str, Any] = {}
    for part in parts:
        merged |= {"problem": "overlapping masks"} if merged.keys() & part.keys() - {"causal", "problem"} else part
    return merged


def _mask(*, q_length: int, kv_length: int, mask_function: Callable, dtype: Any = None, **_: Any) -> Tensor:
    """A problem is only recorded here: models also build masks that no layer uses."""
    found = _read_mask(mask_function)
    problem = found.get("problem", None if found.get("causal") else "a mask that is not causal")
    empty = torch.empty(1, 1, q_length, kv_length, dtype=dtype)
    return markers.mask(empty, found.get("blocks"), found.get("window"), found.get("chunk"), problem)


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, T, D], and likewise key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    layer = type(module).__name__
    if unknown := [name for name, x in others.items() if isinstance(x, Tensor) and name not in _UNREAD]:
        raise UnsupportedError(f"{layer} passes `{unknown[0]}` to attention, which the kernels do not apply")
    if attention_mask is None:
        raise UnsupportedError(f"{layer} attends without a causal mask")
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return markers.attention(q, k, v, s_aux, attention_mask, scale, softcap).unsqueeze(0), None


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """hidden_states `[T, H]`; the experts that each token is routed to and their weights, `[T, k]`."""
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError(f"{type(module).__name__} normalises each expert's output, which sharding would split")
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, name), module.down_proj
    if not module.is_transposed:
        up, down = up.transpose(1, 2), down.transpose(1, 2)
    routing = (top_k_index, down.shape[0], down.shape[1])
    rows = markers.dispatch(hidden_states.unsqueeze(1).expand(-1, top_k_index.shape[1], -1), *routing)
    rows = markers.grouped_linear(rows, up, *routing, False)
    if module.has_bias:
        rows = rows + markers.dispatch(getattr(module, f"{name}_bias")[top_k_index], *routing)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    out = markers.combine(markers.grouped_linear(rows, down, *routing, True), top_k_weights, *routing)
    if module.has_bias:  # after the sum over devices, or each would add it
        out = out + (module.down_proj_bias[top_k_index] * top_k_weights.unsqueeze(-1)).sum(1)
    return out.to(hidden_states.dtype)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
ExpertsInterface.register(NAME, _experts)
