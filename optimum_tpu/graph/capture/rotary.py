"""Dynamic and long RoPE change every angle once a sequence passes some length, which cached keys cannot follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def _switches(module: nn.Module) -> Iterator[tuple[Any, str | None, int]]:
    """Yields each embedding that switches, the type of layer for which it does if it has several, and the length."""
    layer: Any
    for layer in module.modules():
        kinds = getattr(layer, "rope_type", None)
        for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if kind == "longrope":
                parameters = layer.config.rope_parameters
                yield layer, layer_type, parameters.get(layer_type, parameters)["original_max_position_embeddings"]
            elif isinstance(kind, str) and "dynamic" in kind:
                yield layer, layer_type, layer.config.max_position_embeddings


def switch_length(module: nn.Module) -> int | None:
    """Returns the length up to which the angles of short sequences hold, or None if they always do."""
    return min((length for _, _, length in _switches(module)), default=None)


@contextmanager
def pinned(module: nn.Module) -> Iterator[None]:
    """Keeps the angles of short sequences while the module is traced."""
    switches = list(_switches(module))
    before = {layer: layer.rope_type for layer, _, _ in switches}
    for layer, layer_type, _ in switches:
        layer.rope_type = {**layer.rope_type, layer_type: "default"} if layer_type else "default"
    try:
        yield
    finally:
        for layer, kinds in before.items():
            layer.rope_type = kinds
