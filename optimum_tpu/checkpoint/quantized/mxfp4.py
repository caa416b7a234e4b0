"""Reads MXFP4 as gpt-oss has it: stacks of experts in 4-bit floats, with a power of two for each 32 inputs."""

from collections.abc import Set
from typing import Any

import torch

from optimum_tpu.checkpoint.quantized.matrix import Matrix, Parts
from optimum_tpu.checkpoint.quantized.packing import nibbles
from optimum_tpu.checkpoint.quantized.scheme import Layer, Scheme, is_listed
from optimum_tpu.checkpoint.quantized.tensors import checked
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.graph.formats import Element, Format

_GROUP = 32
_FORMAT = Format(Element.FP4, _GROUP, scale_dtype=torch.uint8)
_SUFFIXES = ("_blocks", "_scales")


class Mxfp4(Scheme):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._left_out = tuple(settings.get("modules_to_not_convert") or ())

    def predict(self, layer: Layer) -> Format | None:
        is_stack = len(layer.shape) == 3
        return _FORMAT if is_stack and not is_listed(layer.name, self._left_out) else None

    def find(self, names: Set[str]) -> dict[str, list[str]]:
        matrices = {name.rpartition("_")[0] for name in names if name.endswith(_SUFFIXES)} - names
        return {name: [name + suffix for suffix in _SUFFIXES if name + suffix in names] for name in matrices}

    def open(self, name: str, files: Tensors) -> Matrix:
        blocks = f"{name}_blocks"
        scales = f"{name}_scales"
        experts, outputs, groups, _ = checked(
            files, blocks, (None, None, None, _GROUP // 2), dtypes=[torch.uint8]
        ).shape
        checked(files, scales, (experts, outputs, groups), dtypes=[torch.uint8])
        parts: Parts = {
            "values": lambda: nibbles(files.read(blocks).flatten(-2)),
            "scales": lambda: files.read(scales),
        }
        return Matrix(_FORMAT, (experts, outputs, groups * _GROUP), parts, transposed=True)
