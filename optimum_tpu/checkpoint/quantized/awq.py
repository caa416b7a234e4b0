"""Reads AWQ in its usual layout, `gemm`: 4-bit integers with zero points, packed along the outputs."""

from collections.abc import Set
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.checkpoint.quantized.encoding import FLOATS, Encoding
from optimum_tpu.checkpoint.quantized.layers import find_layers, group_width, refusal
from optimum_tpu.checkpoint.quantized.matrix import Matrix, Parts
from optimum_tpu.checkpoint.quantized.packing import integers
from optimum_tpu.checkpoint.quantized.scheme import Layer, Scheme
from optimum_tpu.checkpoint.quantized.tensors import checked
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.graph.formats import Element, Format

_METHOD = "AWQ"
_refusal = partial(refusal, _METHOD)

_BITS = 4
_OUTPUTS_IN_A_WORD = 8


class Awq(Scheme):
    def __init__(self, settings: dict[str, Any]) -> None:
        bits = settings.get("bits", settings.get("w_bit", _BITS))
        if bits != _BITS:
            raise _refusal(f"`bits` of {bits}", "4")
        for key in ("version", "format", "checkpoint_format"):
            layout = str(settings.get(key) or "gemm").lower()
            if layout != "gemm":
                raise _refusal(f"the layout `{layout}`", "`gemm`")
        if settings.get("backend") == "llm-awq":
            raise _refusal("the layout `llm-awq`", "`gemm`")
        for key in ("rotation", "adapter"):
            if settings.get(key):
                raise _refusal(f"`{key}`")
        width = group_width(_METHOD, settings.get("group_size", settings.get("q_group_size", 128)))
        self._encoding = Encoding(Element.INT4, width=width, has_zeros=True)  # the layout has them even if symmetric
        self._left_out = settings.get("modules_to_not_convert") or ()
        self._has_head = settings.get("lm_head")

    def predict(self, layer: Layer) -> Format | None:
        if (layer.is_head and not self._has_head) or any(part in layer.name for part in self._left_out):
            return None
        return self._encoding.format(layer.inputs, torch.float16)

    def find(self, names: Set[str]) -> dict[str, list[str]]:
        for name in sorted(names):
            owner, _, attribute = name.rpartition(".")
            if attribute == "scales" and f"{owner}.qweight" not in names and f"{owner}.qzeros" not in names:
                raise _refusal(f"scales for an activation function, such as {name},")
        return find_layers(_METHOD, names, ("qweight", "qzeros"), others=["scales"])

    def open(self, name: str, files: Tensors) -> Matrix:
        layer = name.removesuffix(".weight")
        values, scales, zeros = (f"{layer}.{key}" for key in ("qweight", "scales", "qzeros"))
        inputs, words = checked(files, values, (None, None), dtypes=[torch.int32]).shape
        shape = (words * _OUTPUTS_IN_A_WORD, inputs)
        outputs, groups = self._encoding.grid(shape)
        scale_dtype = checked(files, scales, (groups, outputs), dtypes=FLOATS).dtype
        checked(files, zeros, (groups, words), dtypes=[torch.int32])
        parts: Parts = {
            "values": lambda: _unpack(files.read(values)),
            "scales": lambda: files.read(scales).T,
            "zeros": lambda: _unpack(files.read(zeros)),
        }
        return Matrix(self._encoding.format(inputs, scale_dtype), shape, parts)


def _unpack(words: Tensor) -> Tensor:
    """Turns `[columns, outputs / 8]` into `[outputs, columns]`. A word has its four even outputs, then the odd ones."""
    fields = integers(words.T.unsqueeze(-1), _BITS)  # [words, columns, 8]
    by_parity = fields.unflatten(-1, (2, 4))
    return by_parity.permute(0, 3, 2, 1).flatten(0, 2)
