"""Reads compressed-tensors, the format of llm-compressor: integers and floats of 4 or 8 bits, in any mix."""

import re
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.checkpoint.quantized.encoding import FLOATS, Encoding
from optimum_tpu.checkpoint.quantized.layers import find_layers, names_of, pattern, refusal
from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.quantized.packing import integers, nibbles
from optimum_tpu.checkpoint.quantized.scheme import Layer, Scheme
from optimum_tpu.checkpoint.quantized.tensors import block_scales, checked
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.errors import CheckpointError
from optimum_tpu.graph.formats import Element, Format

_METHOD = "compressed-tensors"
_refusal = partial(refusal, _METHOD)

_ELEMENTS = {("int", 8): Element.INT8, ("int", 4): Element.INT4, ("float", 8): Element.FP8, ("float", 4): Element.FP4}
_FILE_FORMATS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_MARKS = ("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
_MX_GROUP = 32  # floats in groups of this size have bare exponents for scales
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embeddings?|wte)$")


@dataclass(frozen=True)
class _Group:
    """How one of the config's groups has its weights."""

    encoding: Encoding
    is_reordered: bool  # whether its layers say which group of scales each input is in


class CompressedTensors(Scheme):
    def __init__(self, settings: dict[str, Any]) -> None:
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")  # dense files hold their zeros
        if sparsity != "dense":
            raise _refusal(f"a `sparsity_config` of `{sparsity}`")
        for key in ("transform_config", "moe_sparsity_config"):
            if settings.get(key):
                raise _refusal(f"a `{key}`")

        self._groups: dict[str, _Group | None] = {}  # by target. None rounds only activations.
        for name, group in (settings.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise _refusal(f"a group that only names the preset `{name}`")
            parsed = _parse_group(group, settings.get("format")) if group.get("weights") else None
            self._groups.update(dict.fromkeys(group.get("targets") or (), parsed))
        self._targets = _Targets(self._groups.keys())
        self._ignored = _Targets(set(settings.get("ignore") or ()))

    def predict(self, layer: Layer) -> Format | None:
        if any(map(self._ignored.match, names_of(layer))):
            return None
        target = self._targets.match(layer.name)
        group = self._groups[target] if target else None
        return group.encoding.format(layer.inputs, layer.dtype) if group else None

    def find(self, names: Set[str]) -> dict[str, list[str]]:
        return find_layers(_METHOD, names, _MARKS, others=["weight"])

    def open(self, name: str, files: Tensors) -> Matrix:
        group = self._group_of(name.removesuffix(".weight"))
        encoding = group.encoding
        shape, values = _open_values(files, name, encoding.element)
        scales = f"{name}_scale"
        scale_dtype = checked(files, scales, *encoding.scale_shapes(shape), dtypes=encoding.scale_dtypes).dtype
        format = encoding.format(shape[-1], scale_dtype)
        parts = {"values": values, **block_scales(format, shape, encoding.block(shape), partial(files.read, scales))}

        zeros = f"{name}_zero_point"
        if encoding.has_zeros:
            parts["zeros"] = _open_zeros(files, zeros, encoding, shape)
        elif zeros in files and files.read(zeros).float().any():
            raise CheckpointError(f"the checkpoint's {zeros} is not zero, but its config says `symmetric`")

        global_scale = f"{name}_global_scale"
        if encoding.has_global_scale:
            checked(files, global_scale, (1,), (), dtypes=FLOATS)
            parts["row_scales"] = lambda: files.read(global_scale).float().reciprocal()  # it is saved as a divisor
        elif global_scale in files:
            raise _refusal(f"{global_scale} in a layer that is not NVFP4")

        matrix = Matrix(format, shape, parts)
        groups = f"{name}_g_idx"
        if format.group and (group.is_reordered or groups in files):
            checked(files, groups, shape[-1:])
            return matrix.sorted_by_group(files.read(groups), groups)
        return matrix

    def _group_of(self, layer: str) -> _Group:
        """Returns the group of a layer that the files hold quantized."""
        target = self._targets.match(layer)
        if target and (group := self._groups[target]):
            return group
        # Targets may be in the names that the model had when it was quantized, and not in those that it was saved with.
        groups = {group for group in self._groups.values() if group}
        if len(groups) != 1:
            raise CheckpointError(f"the checkpoint's {layer} is quantized, but is in none of its `config_groups`")
        return groups.pop()


class _Targets:
    """A config's list of layers: by name, by regular expression after `re:`, or by class."""

    def __init__(self, targets: Set[str]) -> None:
        self._targets = targets
        self._patterns = {target: pattern(target[3:]) for target in sorted(targets) if target.startswith("re:")}

    def match(self, layer: str) -> str | None:
        """Returns the entry that selects the layer. A name comes before an expression, and that before a class."""
        if layer in self._targets:
            return layer
        for target, expression in self._patterns.items():
            if expression.match(layer):
                return target
        layer_class = "Embedding" if _EMBEDDING.search(layer) else "Linear"
        return layer_class if layer_class in self._targets else None


def _parse_group(group: dict[str, Any], file_format: str | None) -> _Group:
    file_format = group.get("format") or file_format
    if file_format and file_format not in _FILE_FORMATS:
        raise _refusal(f"the format `{file_format}`")
    weights = group["weights"]
    if weights.get("dynamic"):
        raise _refusal("`dynamic` weights")
    actorder = weights.get("actorder") or "weight"  # this and `static` leave no trace in the files
    if actorder not in ("weight", "static", "group", "dynamic", True):
        raise _refusal(f"the `actorder` `{actorder}`")

    encoding = _parse_encoding(weights)
    activations = group.get("input_activations")
    if activations and encoding.element.bits == 8 and _number_type(activations) == _number_type(weights):
        encoding = replace(encoding, rounds_activations=True)
    return _Group(encoding, is_reordered=actorder not in ("weight", "static"))


def _number_type(arguments: dict[str, Any]) -> tuple[str, int]:
    return str(arguments.get("type", "int")).lower(), arguments.get("num_bits", 8)


def _parse_encoding(weights: dict[str, Any]) -> Encoding:
    kind, bits = _number_type(weights)
    element = _ELEMENTS.get((kind, bits))
    if element is None:
        raise _refusal(f"{bits}-bit `{kind}` weights", "integers and floats of 4 or 8 bits")
    has_zeros = not weights.get("symmetric", True)
    if has_zeros and kind == "float":
        raise _refusal("floats that are not `symmetric`")

    size = weights.get("group_size")
    block = weights.get("block_structure")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.get("strategy") or implied
    has_size = isinstance(size, int) and size > 0
    if strategy == "tensor_group" and has_size and element is Element.FP4:
        return Encoding.nvfp4(size)
    has_exponents = element is Element.FP4 or "uint8" in str(weights.get("scale_dtype"))
    if strategy == "group" and size == _MX_GROUP and has_exponents:
        return Encoding(element, width=size, scale_dtype=torch.uint8, has_zeros=has_zeros)
    if element is not Element.FP4:
        if strategy == "tensor":
            return Encoding(element, height=None, has_zeros=has_zeros)
        if strategy == "channel":
            return Encoding(element, has_zeros=has_zeros)
        if strategy == "group" and has_size:
            return Encoding(element, width=size, has_zeros=has_zeros)
        if strategy == "block" and block and not has_zeros:
            height, width = map(int, block.split("x")) if isinstance(block, str) else block
            return Encoding(element, height, width)
    sizes = f"`group_size` {size}, `block_structure` {block}, `symmetric` {not has_zeros}"
    raise _refusal(f"{element.value} weights and the strategy `{strategy}` ({sizes})")


def _open_values(files: Tensors, name: str, element: Element) -> tuple[tuple[int, ...], Callable[[], Tensor]]:
    """Returns a matrix's shape, and what reads its values."""
    packed = f"{name}_packed"
    if element is Element.FP4:
        outputs, pairs = checked(files, packed, (None, None), dtypes=[torch.uint8]).shape
        return (outputs, 2 * pairs), lambda: nibbles(files.read(packed))
    if element is Element.FP8 or name in files:
        shape = checked(files, name, (None, None), (None, None, None), dtypes=[element.dtype]).shape
        return shape, partial(_read_unpacked, files, name, element)
    checked(files, packed)
    checked(files, f"{name}_shape", (2,))
    outputs, inputs = map(int, files.read(f"{name}_shape"))
    checked(files, packed, (outputs, ceil_div(inputs * element.bits, 32)), dtypes=[torch.int32])
    return (outputs, inputs), lambda: integers(files.read(packed), element.bits)[:, :inputs]


def _open_zeros(files: Tensors, name: str, encoding: Encoding, shape: tuple[int, ...]) -> Callable[[], Tensor]:
    """Returns what reads a matrix's zero points. They are signed, and packed along the outputs if at all."""
    grid = encoding.grid(shape)
    bits = encoding.element.bits
    if checked(files, name, dtypes=[torch.int32, torch.int8]).dtype == torch.int8:
        checked(files, name, *encoding.scale_shapes(shape))
        return lambda: _read_unpacked(files, name, encoding.element).reshape(grid)
    rows, groups = grid[-2:]
    checked(files, name, (ceil_div(rows * bits, 32), groups))
    return lambda: integers(files.read(name).T, bits).T[:rows]


def _read_unpacked(files: Tensors, name: str, element: Element) -> Tensor:
    """Reads numbers that are saved one to a byte, whatever their bits."""
    tensor = files.read(name)
    if element is Element.INT4 and (tensor.min() < -8 or tensor.max() > 7):
        raise CheckpointError(f"the checkpoint's {name} holds numbers that do not fit the 4 bits of its config")
    return tensor
