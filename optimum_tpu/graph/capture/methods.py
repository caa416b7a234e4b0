"""Stand-ins for the two methods in transformers that neither an interface nor a general rule reaches."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.capture import markers


def _is_edited(experts: nn.Module) -> bool:
    is_own_class = type(experts).__module__.startswith("transformers.models.")
    return not is_own_class or "forward" in vars(experts) or bool(experts._forward_hooks or experts._forward_pre_hooks)


def _experts_with_scaled_inputs(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Marks Llama 4's experts, whose gates scale their inputs. As written, every expert runs on every token."""
    if _is_edited(module.experts):
        raise UnsupportedError(
            f"{type(module).__name__}'s experts are wrapped or hooked, and only their weights are read"
        )
    x = hidden_states.flatten(0, -2)
    scores, logits = module.router(x)
    ids = logits.topk(module.top_k).indices
    gates = scores.gather(1, ids)
    experts, width, _ = module.experts.down_proj.shape
    routing = (ids, experts, width)
    rows = markers.dispatch(x.unsqueeze(1) * gates.unsqueeze(2), *routing)
    gate, up = markers.grouped_linear(rows, module.experts.gate_up_proj, *routing, False).chunk(2, dim=1)
    rows = markers.grouped_linear(up * module.experts.act_fn(gate), module.experts.down_proj, *routing, True)
    return module.shared_expert(x) + markers.combine(rows, torch.ones_like(gates), *routing), logits


def _alibi_table(module: Any, num_heads: int, sequence_length: int, **settings: Any) -> Tensor:
    """Marks MPT's ALiBi. As written, it is a table that each layer cuts to the number of tokens."""
    two_keys = type(module).build_mpt_alibi_tensor(module, num_heads, 2, **settings)
    return markers.alibi(two_keys[:, 0, 1] - two_keys[:, 0, 0])


_METHODS: dict[str, dict[str, Callable]] = {
    "transformers.models.llama4.modeling_llama4.Llama4TextMoe": {"forward": _experts_with_scaled_inputs},
    "transformers.models.mpt.modeling_mpt.MptModel": {"build_mpt_alibi_tensor": _alibi_table},
}


def replace_methods(layer: nn.Module) -> None:
    """Gives one layer of a skeleton the stand-ins for its class, if there are any."""
    for name, stand_in in _METHODS.get(f"{type(layer).__module__}.{type(layer).__name__}", {}).items():
        if name not in vars(layer):  # a caller's own method is traced as it is
            setattr(layer, name, MethodType(stand_in, layer))
