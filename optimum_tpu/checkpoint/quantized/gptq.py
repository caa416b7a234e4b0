"""Reads GPTQ, as AutoGPTQ and GPTQModel save it: integers of 4 or 8 bits, packed along the inputs."""

import re
from collections.abc import Set
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.checkpoint.quantized.encoding import FLOATS, Encoding
from optimum_tpu.checkpoint.quantized.layers import find_layers, group_width, pattern, refusal
from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.quantized.packing import integers
from optimum_tpu.checkpoint.quantized.scheme import Layer, Scheme
from optimum_tpu.checkpoint.quantized.tensors import block_scales, checked
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.errors import CheckpointError
from optimum_tpu.graph.formats import Element, Format

_METHOD = "GPTQ"
_refusal = partial(refusal, _METHOD)

_ELEMENTS = {4: Element.INT4, 8: Element.INT8}
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}  # of a word, by the fields' bits


class Gptq(Scheme):
    def __init__(self, settings: dict[str, Any]) -> None:
        layout = "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format")
        layout = str(layout or settings.get("format") or "gptq").lower()
        if layout not in ("gptq", "gptq_v2"):
            raise _refusal(f"the layout `{layout}`", "`gptq` and `gptq_v2`")
        self._is_version_1 = layout == "gptq"
        self._is_by_gptqmodel = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))

        self._settings = settings
        self._overrides = _parse_overrides(settings)
        for variant in [settings, *(variant for _, variant in self._overrides if variant)]:
            _parse_encoding(variant)
        self._only = tuple(f".{name}" for name in _flattened(settings.get("modules_in_block_to_quantize") or []))

    def predict(self, layer: Layer) -> Format | None:
        if layer.is_head:
            is_quantized = self._settings.get("lm_head")
        else:
            is_quantized = not self._only or f".{layer.name}".endswith(self._only)
        settings = self._settings_of(layer.name)
        return _parse_encoding(settings).format(layer.inputs, torch.float16) if is_quantized and settings else None

    def find(self, names: Set[str]) -> dict[str, list[str]]:
        return find_layers(_METHOD, names, ("qweight", "qzeros", "g_idx"), others=["scales"])

    def open(self, name: str, files: Tensors) -> Matrix:
        layer = name.removesuffix(".weight")
        values, scales, zeros, groups = (f"{layer}.{key}" for key in ("qweight", "scales", "qzeros", "g_idx"))
        settings = self._settings_of(layer) or self._settings
        encoding = _parse_encoding(settings)
        bits = encoding.element.bits

        words, outputs = checked(files, values, (None, None), dtypes=[torch.int32]).shape
        inputs = words * 32 // bits
        shape = (outputs, inputs)
        _, group_count = encoding.grid(shape)
        scale_dtype = checked(files, scales, (group_count, outputs), dtypes=FLOATS).dtype
        checked(files, zeros, (group_count, ceil_div(outputs * bits, 32)), dtypes=[torch.int32])

        def read_zeros() -> Tensor:
            return self._unpack_zeros(files.read(zeros), bits).T[:outputs]

        format = encoding.format(inputs, scale_dtype)
        parts = dict(block_scales(format, shape, encoding.block(shape), lambda: files.read(scales).T))
        parts["values"] = lambda: integers(files.read(values).T, bits)
        if encoding.has_zeros:
            parts["zeros"] = read_zeros
        elif read_zeros().any():
            raise CheckpointError(
                f"the checkpoint's {zeros} are not all in the middle of their range, but its config says `sym`: "
                "that or its `checkpoint_format` is wrong"
            )

        matrix = Matrix(format, shape, parts)
        if group_count > 1 and (settings.get("desc_act") or groups in files):
            checked(files, groups, (inputs,))
            return matrix.sorted_by_group(files.read(groups), groups)
        return matrix

    def _settings_of(self, layer: str) -> dict[str, Any] | None:
        """Returns the settings as the first entry of `dynamic` that matches changes them."""
        return next((variant for expression, variant in self._overrides if expression.match(layer)), self._settings)

    def _unpack_zeros(self, words: Tensor, bits: int) -> Tensor:
        """Returns signed zero points. Version 1 saves each less one, so that the lowest wraps around."""
        if not self._is_version_1:
            return integers(words, bits)
        if self._is_by_gptqmodel:  # it subtracts from whole words, so a field that wraps borrows from the next
            return integers(words + _ONE_IN_EACH_FIELD[bits], bits)
        saved = integers(words, bits)
        middle = 2 ** (bits - 1)
        return torch.where(saved == middle - 1, -middle, saved + 1)


def _parse_overrides(settings: dict[str, Any]) -> list[tuple[re.Pattern[str], dict[str, Any] | None]]:
    """Returns each expression in `dynamic`, with the settings of the layers that it matches. None leaves them plain."""
    overrides = []
    for key, changes in (settings.get("dynamic") or {}).items():
        expression = pattern(key.removeprefix("+:").removeprefix("-:"))
        is_left_out = key.startswith("-:")
        overrides.append((expression, None if is_left_out else settings | changes))
    return overrides


def _parse_encoding(settings: dict[str, Any]) -> Encoding:
    bits = settings.get("bits")
    if bits not in _ELEMENTS:
        raise _refusal(f"`bits` of {bits}", "4 and 8")
    if settings.get("pack_dtype", "int32") != "int32":
        raise _refusal(f"a `pack_dtype` of `{settings['pack_dtype']}`", "`int32`")
    for key in ("rotation", "adapter"):
        if settings.get(key):
            raise _refusal(f"`{key}`")
    width = group_width(_METHOD, settings.get("group_size", 128))
    return Encoding(_ELEMENTS[bits], width=width, has_zeros=not settings.get("sym"))


def _flattened(entries: list[Any]) -> list[str]:
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]
