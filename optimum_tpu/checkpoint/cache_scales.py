"""Reads the scales that a checkpoint brings for an 8-bit cache. A key or a value is cached divided by its scale."""

from collections.abc import Collection
from typing import Any

import torch

from optimum_tpu.checkpoint.quantized.settings import quantization_settings
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.checkpoint.weights import Weights
from optimum_tpu.errors import CheckpointError

# The names of the keys' scale and the values', within an attention layer.
_SPELLINGS = (
    ("k_scale", "v_scale"),  # compressed-tensors
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("k_proj.output_scale", "v_proj.output_scale"),  # early compressed-tensors
    ("kv_scale", "kv_scale"),  # AutoFP8
)
_ENDINGS = tuple(f".{name}" for pair in _SPELLINGS for name in pair)


class CacheScales:
    """The scales in a checkpoint's files."""

    def __init__(self, files: Tensors, weights: Weights, names: Collection[str], are_declared: bool) -> None:
        files.fetch(names)
        self._files = files
        self._weights = weights
        self._names = names
        self._are_declared = are_declared

    @classmethod
    def find(cls, config: Any, files: Tensors, weights: Weights) -> "CacheScales | None":
        """Returns the checkpoint's scales, or None if the files hold none and the config declares none."""
        names = {name for name in weights.unclaimed_names if name.endswith(_ENDINGS)}
        are_declared = _declares_scales(quantization_settings(config))
        return cls(files, weights, names, are_declared) if names or are_declared else None

    def of_layer(self, weight: str, heads: int) -> tuple[list[float], list[float]]:
        """Returns each head's scale for keys and for values, in the layer one of whose projections has `weight`."""
        layer = self._weights.saved_name(weight).rsplit(".", 2)[0]
        pairs = [(f"{layer}.{keys}", f"{layer}.{values}") for keys, values in _SPELLINGS]
        saved = [pair for pair in pairs if any(name in self._names for name in pair)]
        if not saved and not self._are_declared:
            return [1.0] * heads, [1.0] * heads
        keys, values = (saved or pairs)[0]
        return self._read(keys, heads), self._read(values, heads)

    def _read(self, name: str, heads: int) -> list[float]:
        if name not in self._names:
            raise CheckpointError(
                f"the checkpoint lacks {name}, one of its scales for an 8-bit cache: load it without `cache_dtype`"
            )
        saved = self._files.read(name)
        scales = saved.float().squeeze()
        if scales.shape not in ((), (heads,)):
            raise CheckpointError(
                f"the checkpoint's {name} is {list(saved.shape)}, but an 8-bit cache takes one scale, "
                f"or one for each of {heads} heads"
            )
        is_valid = scales.isfinite() & (scales >= torch.finfo(torch.float32).tiny)  # XLA reads anything less as 0
        if not is_valid.all():
            raise CheckpointError(
                f"the checkpoint's {name} holds {scales[~is_valid][0]:g}, but a scale must be positive and finite"
            )
        return scales.expand(heads).tolist()


def _declares_scales(settings: dict[str, Any]) -> bool:
    """Tells whether the config promises scales for every layer."""
    scheme = settings.get("kv_cache_scheme")
    if settings.get("quant_method") == "modelopt":  # it saves none where it casts without calibrating
        return False
    return not scheme.get("dynamic") if isinstance(scheme, dict) else scheme == "static"
