"""Reads what NVIDIA's ModelOpt exports: fp8 by tensor, channel or block, NVFP4, and mixes of them."""

import fnmatch
import re
from collections.abc import Set
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.checkpoint.quantized.encoding import FLOATS, Encoding
from optimum_tpu.checkpoint.quantized.layers import find_layers, group_width, names_of, refusal
from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.quantized.packing import nibbles
from optimum_tpu.checkpoint.quantized.scheme import Layer, Scheme
from optimum_tpu.checkpoint.quantized.tensors import block_scales, checked
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.errors import CheckpointError
from optimum_tpu.graph.formats import Element, Format

_METHOD = "ModelOpt"
_refusal = partial(refusal, _METHOD)

Shape = tuple[int, ...]
_SCALES = ("weight_scale", "weight_scale_2")
_FUSED = {  # a mix may list these layers by the names that they have once they are fused
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


class ModelOpt(Scheme):
    def __init__(self, settings: dict[str, Any]) -> None:
        settings = settings.get("quantization") or settings  # as hf_quant_config.json has them
        globs = settings.get("exclude_modules") or settings.get("ignore") or [""]
        self._left_out = re.compile("|".join(map(fnmatch.translate, globs)))
        self._by_layer: dict[str, dict[str, Any]] = settings.get("quantized_layers") or {}
        is_mixed = settings.get("quant_algo") == "MIXED_PRECISION" and self._by_layer
        self._encoding = None if is_mixed else _parse_encoding(settings)

    def predict(self, layer: Layer) -> Format | None:
        if any(self._left_out.match(owner) for name in names_of(layer) for owner in _owners(name)):
            return None
        encoding = self._encoding_of(layer.name)
        return encoding.format(layer.inputs, torch.float32) if encoding else None

    def find(self, names: Set[str]) -> dict[str, list[str]]:
        found = find_layers(_METHOD, names, _SCALES, others=["weight"])
        for name in names:  # a stack of experts is a parameter with no layer of its own
            if name.endswith("pre_quant_scale"):
                raise _refusal(f"a tensor such as {name}")
            if scales := [f"{name}_{key}" for key in _SCALES if f"{name}_{key}" in names]:
                found[name] = [name, *scales]
        return found

    def open(self, name: str, files: Tensors) -> Matrix:
        layer = name.removesuffix(".weight")
        encoding = self._encoding_of(layer)
        if encoding is None:
            raise CheckpointError(f"the checkpoint's {layer} is quantized, but is not among its `quantized_layers`")
        is_stack = name == layer
        shape = _shape_of(files, name, encoding.element, is_stack)

        def read(tensor_name: str) -> Tensor:
            """A stack's tensors are saved as `[experts, inputs, outputs]`."""
            tensor = files.read(tensor_name)
            return tensor.mT if tensor.ndim == 3 else tensor

        scales = f"{name}_weight_scale" if is_stack else f"{name}_scale"
        grids = _scale_grids(encoding, shape)
        saved = checked(files, scales, *grids, dtypes=encoding.scale_dtypes)
        format = encoding.format(shape[-1], saved.dtype)
        grid = grids[saved.shape]
        parts = dict(block_scales(format, shape, encoding.block(shape), lambda: read(scales).reshape(grid)))
        parts["values"] = lambda: nibbles(read(name)) if encoding.element is Element.FP4 else read(name)

        global_scale = f"{scales}_2"
        if encoding.has_global_scale:
            checked(files, global_scale, *dict.fromkeys([(), (1,), shape[:-2]]), dtypes=FLOATS)
            parts["row_scales"] = lambda: files.read(global_scale).reshape(-1, *[1] * (len(shape) - 1))
        elif global_scale in files:
            raise _refusal(f"{global_scale} in a layer that is not NVFP4")
        return Matrix(format, shape, parts, transposed=is_stack)

    def _encoding_of(self, layer: str) -> Encoding | None:
        """Returns a layer's encoding. In a mix, one that cannot be read is refused only if the model has its layer."""
        if self._encoding:
            return self._encoding
        parent, _, last = layer.rpartition(".")
        for name in [*_owners(layer), f"{parent}.{_FUSED.get(last)}"]:
            if name in self._by_layer:
                return _parse_encoding(self._by_layer[name])
        return None


def _parse_encoding(settings: dict[str, Any]) -> Encoding:
    algorithm = str(settings.get("quant_algo")).upper()
    for key in ("pre_quant_scale", "has_zero_point"):
        if settings.get(key):
            raise _refusal(f"`{algorithm}` and its `{key}`")
    if algorithm == "FP8":
        return Encoding(Element.FP8, height=None, rounds_activations=True)
    if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        return Encoding(Element.FP8, rounds_activations=True)
    if algorithm == "FP8_PB_WO":
        side = group_width(_METHOD, settings.get("group_size") or 128)
        return Encoding(Element.FP8, side, side)
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return Encoding.nvfp4(group_width(_METHOD, settings.get("group_size") or 16))
    raise _refusal(f"the `quant_algo` `{settings.get('quant_algo')}`", "fp8 and NVFP4")


def _owners(layer: str) -> list[str]:
    """Returns the name of a layer, and then those of the modules that it is in."""
    return [layer.rsplit(".", levels)[0] for levels in range(layer.count(".") + 1)]


def _shape_of(files: Tensors, name: str, element: Element, is_stack: bool) -> Shape:
    """Checks a matrix's values, and returns its shape as `[..., outputs, inputs]`."""
    dtype, in_a_byte = (torch.uint8, 2) if element is Element.FP4 else (element.dtype, 1)
    if is_stack:
        experts, columns, outputs = checked(files, name, (None, None, None), dtypes=[dtype]).shape
        return experts, outputs, columns * in_a_byte
    outputs, columns = checked(files, name, (None, None), dtypes=[dtype]).shape
    return outputs, columns * in_a_byte


def _scale_grids(encoding: Encoding, shape: Shape) -> dict[Shape, Shape]:
    """Maps each shape in which a matrix's scales may be saved to the grid that they make."""
    grid = encoding.grid(shape)
    *stack, rows, groups = grid
    if not stack:
        return dict.fromkeys([*encoding.scale_shapes(shape), (rows, 1, groups, 1)], grid)
    (experts,) = stack
    grids: dict[Shape, Shape] = {(experts, groups, rows): grid}
    if encoding.width is None:  # ModelOpt takes a stack for one tensor, whose channels are its experts
        grids[() if encoding.height is None else (experts,)] = (-1, 1, 1)
    return grids
