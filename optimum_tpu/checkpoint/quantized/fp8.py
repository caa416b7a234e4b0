"""Reads fp8 with scales for blocks, channels or whole tensors, and the 4-bit experts that may stand beside it."""

from collections.abc import Container, Set
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.checkpoint.quantized.matrix import Matrix, Parts
from optimum_tpu.checkpoint.quantized.packing import nibbles
from optimum_tpu.checkpoint.quantized.scheme import Layer, Scheme, is_listed
from optimum_tpu.checkpoint.quantized.tensors import Block, block_format, block_scales, find_block
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.errors import CheckpointError, UnsupportedError
from optimum_tpu.graph.formats import Element, Format

_USUAL_BLOCK = (128, 128)  # which transformers assumes of a config that has no such setting
_FP4_BLOCK = (1, 32)  # fixed by the format: the config's size is that of the fp8 tensors
_FP4_DTYPES = (torch.int8, torch.float4_e2m1fn_x2)
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


class Fp8(Scheme):
    """The methods `fp8` and `fbgemm_fp8`: each weight keeps its name and its shape, and has a grid of scales."""

    def __init__(self, settings: dict[str, Any]) -> None:
        activations = settings.get("activation_scheme", "dynamic")
        if str(activations).lower() not in ("dynamic", "static"):
            raise UnsupportedError(f"fp8 checkpoints with the activation_scheme `{activations}` cannot be read")
        self._stated_block = settings.get("weight_block_size")
        if self._stated_block is not None and not _is_block(self._stated_block):
            raise CheckpointError(f"weight_block_size must be two positive integers, not {self._stated_block}")
        self._block = settings.get("weight_block_size", _USUAL_BLOCK)
        self._has_fp4_experts = settings.get("expert_dtype") == "fp4"
        self._left_out = tuple(settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ())

    def predict(self, layer: Layer) -> Format | None:
        if layer.is_head or is_listed(layer.name, self._left_out):
            return None
        if self._has_fp4_experts and ".experts." in layer.name:
            return block_format(Element.FP4, _FP4_BLOCK[1], layer.inputs, torch.uint8)
        width = self._stated_block[1] if self._stated_block else layer.inputs
        return block_format(Element.FP8, width, layer.inputs, torch.float32, rounds_activations=True)

    def find(self, names: Set[str]) -> dict[str, list[str]]:
        return {name: [name, scales] for name in names if (scales := _scales_of(name, names))}

    def open(self, name: str, files: Tensors) -> Matrix | None:
        scales = _scales_of(name, files)
        assert scales
        saved = files.type(name)
        if saved.dtype.itemsize > 1 and not scales.endswith("_scale_inv"):
            return None  # a layer that is not quantized may have a `scale` of its own
        if len(saved.shape) < 2:
            raise CheckpointError(f"the checkpoint's {name} is {list(saved.shape)}, but only a matrix has scales")
        if saved.dtype in _FP4_DTYPES:
            return _fp4_matrix(files, name, scales)
        block = find_block(files, scales, saved.shape, self._block)
        matrix = partial(_fp8_matrix, files, name, scales, block)
        return replace(matrix(transposed=False), turned=partial(matrix, transposed=True))


def _is_block(size: Any) -> bool:
    return isinstance(size, list | tuple) and len(size) == 2 and all(isinstance(x, int) and x > 0 for x in size)


def _scales_of(name: str, names: Container[str]) -> str | None:
    """Returns the name under which this tensor's scales were saved, if it has any."""
    spellings = [f"{name}_scale_inv", f"{name}_scale"]
    layer, _, attribute = name.rpartition(".")
    if attribute == "weight":
        spellings += [f"{layer}.scale", f"{layer}.qscale_weight"]
    return next((spelling for spelling in spellings if spelling in names), None)


def _fp8_matrix(files: Tensors, name: str, scales: str, block: Block, transposed: bool) -> Matrix:
    """Returns the matrix that was saved as `[..., outputs, inputs]`, or the other way round if `transposed`."""
    saved = files.type(name)
    *stack, outputs, inputs = saved.shape
    height, width = block
    if transposed:
        outputs, inputs = inputs, outputs
        height, width = width, height
    shape = (*stack, outputs, inputs)

    def oriented(tensor: Tensor) -> Tensor:
        tensor = tensor.reshape(*tensor.shape, *[1] * (len(shape) - tensor.ndim))
        return tensor.mT if transposed else tensor

    format = block_format(Element.FP8, width, inputs, _scale_dtype(files, scales), rounds_activations=True)
    parts: Parts = {
        "values": lambda: oriented(files.read(name)),
        **block_scales(format, shape, (height, width), lambda: oriented(_read_scales(files, scales))),
    }
    return Matrix(format, shape, parts, transposed, has_other_values=saved.dtype != Element.FP8.dtype)


def _fp4_matrix(files: Tensors, name: str, scales: str) -> Matrix:
    *rows, pairs = files.type(name).shape
    shape = (*rows, 2 * pairs)
    block = find_block(files, scales, shape, _FP4_BLOCK)
    format = block_format(Element.FP4, block[1], shape[-1], _scale_dtype(files, scales))
    parts: Parts = {
        "values": lambda: nibbles(files.read(name)),
        **block_scales(format, shape, block, partial(_read_scales, files, scales)),
    }
    return Matrix(format, shape, parts)


def _scale_dtype(files: Tensors, scales: str) -> torch.dtype:
    """Returns the type to hold scales in. No config says which floats they are, so all become the widest."""
    return torch.uint8 if files.type(scales).dtype in _EXPONENT_DTYPES else torch.float32


def _read_scales(files: Tensors, scales: str) -> Tensor:
    grid = files.read(scales)
    return grid.view(torch.uint8) if grid.dtype in _EXPONENT_DTYPES else grid
