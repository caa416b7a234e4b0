"""Multiplies an FP8 checkpoint's tensors by their scales as they were saved, before any is fused, split or stacked."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.errors import CheckpointError

_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_FP4_BLOCK = (1, 32)  # fixed by the format: the config's size is that of the FP8 tensors
_EXPONENT_BIAS = 127


class Fp8Files:
    """Reads like `TensorFiles`, but gives each quantized tensor in `dtype`."""

    def __init__(self, files: TensorFiles, block_size: Sequence[int] | None, dtype: torch.dtype) -> None:
        self.names = files.names
        self._files = files
        self._block_size = block_size
        self._dtype = dtype
        self._saved = frozenset(files.names)

    def fetch(self, names: Collection[str]) -> None:
        """Downloads the files that hold these tensors and their scales."""
        scales = [scale for name in names if (scale := self._scale_name(name))]
        self._files.fetch([*names, *scales])

    def read(self, name: str) -> Tensor:
        tensor = self._files.read(name)
        scale_name = self._scale_name(name)
        if scale_name is None:
            if tensor.is_floating_point() and tensor.itemsize == 1:
                raise CheckpointError(f"the checkpoint's {name} is {tensor.dtype}, but has no scales")
            return tensor
        if tensor.itemsize > 1 and not scale_name.endswith("_scale_inv"):
            return tensor  # a layer that is not quantized may have a `scale` of its own

        block_size = self._block_size
        if tensor.dtype in (torch.int8, torch.float4_e2m1fn_x2):
            tensor = _unpack_fp4(tensor)
            block_size = _FP4_BLOCK
        scales = _as_grid(self._files.read(scale_name), tensor.shape)
        block = _block_shape(tensor.shape, scales.shape, block_size)
        if block is None:
            blocks = f"blocks of {list(block_size)}" if block_size else "blocks (the config has no weight_block_size)"
            raise CheckpointError(
                f"the checkpoint's {name} is {list(tensor.shape)}, and its scales of {list(scales.shape)} "
                f"are neither for the tensor, nor for its channels, nor for {blocks}"
            )
        return _multiply(tensor, scales, block, self._dtype)

    def _scale_name(self, name: str) -> str | None:
        """Returns the name under which this tensor's scales were saved, if it has any."""
        spellings = [f"{name}_scale_inv", f"{name}_scale"]
        layer, _, attribute = name.rpartition(".")
        if attribute == "weight":
            spellings += [f"{layer}.scale", f"{layer}.qscale_weight"]
        return next((spelling for spelling in spellings if spelling in self._saved), None)


def _unpack_fp4(packed: Tensor) -> Tensor:
    """Turns [..., columns / 2] bytes into [..., columns] values. The low half of a byte comes first."""
    codes = packed.view(torch.uint8)
    pairs = torch.stack([codes & 0xF, codes >> 4], dim=-1)
    return torch.tensor(_FP4_VALUES, dtype=torch.bfloat16)[pairs.flatten(-2).int()]


def _as_grid(scales: Tensor, shape: torch.Size) -> Tensor:
    """Returns the scales in float32, with the dimensions of size 1 that they were saved without."""
    if scales.dtype == torch.uint8:  # bare exponents
        scales = torch.exp2(scales.float() - _EXPONENT_BIAS)
    if scales.numel() == 1:
        return scales.float().reshape(()).expand(*shape[:-2], 1, 1)
    omitted = (1,) * (len(shape) - scales.ndim)
    return scales.float().reshape(*scales.shape, *omitted)


def _block_shape(shape: torch.Size, grid: torch.Size, block_size: Sequence[int] | None) -> Sequence[int] | None:
    """Returns the rows and columns that share a scale, or None if no layout has this grid of scales."""
    if len(shape) < 2:
        return None
    *stack, rows, columns = shape
    layouts: list[Sequence[int]] = [(rows, columns), (1, columns), (rows, 1)]
    if block_size:
        layouts.append(block_size)
    for height, width in layouts:
        if grid == (*stack, ceil_div(rows, height), ceil_div(columns, width)):
            return height, width
    return None


def _multiply(tensor: Tensor, scales: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Scales [..., rows, columns] values one matrix at a time, so that a stack of experts is never all in float32."""
    rows, columns = tensor.shape[-2:]
    block_height, block_width = block
    block_of_row = torch.arange(rows) // block_height
    block_of_column = torch.arange(columns) // block_width
    matrices = tensor.reshape(-1, rows, columns)
    grids = scales.reshape(-1, *scales.shape[-2:])
    result = torch.empty(matrices.shape, dtype=dtype)
    for index, (matrix, grid) in enumerate(zip(matrices, grids)):
        result[index] = matrix.float() * grid[:, block_of_column][block_of_row]
    return result.reshape(tensor.shape)
