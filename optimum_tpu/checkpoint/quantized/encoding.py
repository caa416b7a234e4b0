"""A config's description of its weights, apart from any one matrix's shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.checkpoint.quantized.tensors import Block, block_format
from optimum_tpu.graph.formats import Element, Format

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Encoding:
    element: Element
    height: int | None = 1  # the outputs that share a scale. None is all of them.
    width: int | None = None  # the same, for inputs
    scale_dtype: torch.dtype | None = None  # None is any of `FLOATS`
    has_zeros: bool = False
    has_global_scale: bool = False
    rounds_activations: bool = False

    @classmethod
    def nvfp4(cls, group: int | None) -> "Encoding":
        return cls(Element.FP4, width=group, scale_dtype=torch.float8_e4m3fn, has_global_scale=True)

    @property
    def scale_dtypes(self) -> Sequence[torch.dtype]:
        return [self.scale_dtype] if self.scale_dtype else FLOATS

    def block(self, shape: Sequence[int]) -> Block:
        """Returns the outputs and the inputs that share a scale, in a matrix `[..., outputs, inputs]`."""
        return self.height or shape[-2], self.width or shape[-1]

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of a matrix's scales, with one for each block."""
        *stack, outputs, inputs = shape
        height, width = self.block(shape)
        return (*stack, ceil_div(outputs, height), ceil_div(inputs, width))

    def scale_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Returns the shapes in which a matrix's scales may be saved: the grid, less any of its last sizes of 1."""
        shapes = [self.grid(shape)]
        while shapes[-1][-1:] == (1,):
            shapes.append(shapes[-1][:-1])
        return shapes

    def format(self, inputs: int, float_dtype: torch.dtype) -> Format:
        """Returns the format of a matrix whose scales are in `float_dtype`, unless the encoding fixes their type."""
        width = min(self.width or inputs, inputs)
        dtype = self.scale_dtype or float_dtype
        if self.has_zeros or self.has_global_scale:
            return Format(self.element, width, dtype, self.has_zeros, has_row_scales=self.has_global_scale)
        return block_format(self.element, width, inputs, dtype, self.rounds_activations)
