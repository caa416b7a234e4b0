"""Dynamic and long RoPE change every angle once a sequence passes some length, which cached keys cannot follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class _Switch(NamedTuple):
    embedding: Any
    layer_type: str | None  # for which it switches, if it serves several
    length: int


def _switches(module: nn.Module) -> Iterator[_Switch]:
    layer: Any
    for layer in module.modules():
        rope_types = getattr(layer, "rope_type", None)
        if not isinstance(rope_types, dict):
            rope_types = {None: rope_types}
        for layer_type, rope_type in rope_types.items():
            if rope_type == "longrope":
                settings = layer.config.rope_parameters
                yield _Switch(layer, layer_type, settings.get(layer_type, settings)["original_max_position_embeddings"])
            elif isinstance(rope_type, str) and "dynamic" in rope_type:
                yield _Switch(layer, layer_type, layer.config.max_position_embeddings)


def switch_length(module: nn.Module) -> int | None:
    """Returns the length up to which the angles of short sequences hold, or None if they always do."""
    return min((switch.length for switch in _switches(module)), default=None)


@contextmanager
def pinned(module: nn.Module) -> Iterator[None]:
    """Keeps the angles of short sequences while the module is traced."""
    switches = list(_switches(module))
    before = {switch.embedding: switch.embedding.rope_type for switch in switches}
    for embedding, layer_type, _ in switches:
        embedding.rope_type = {**embedding.rope_type, layer_type: "default"} if layer_type else "default"
    try:
        yield
    finally:
        for embedding, rope_type in before.items():
            embedding.rope_type = rope_type
