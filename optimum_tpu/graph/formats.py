"""The forms in which a matrix is held in few bits. A file format's reader gives one, and so does rounding at load.

A matrix `[..., outputs, inputs]` is `(values - zeros) * scales * row_scales`. Its parts are:

    values      [..., outputs, inputs]  one to a byte, whatever their bits: they are packed only on the way to a device
    scales      [..., outputs, groups]  for each run of `group` inputs, of which the last may be partial
    zeros       [..., outputs, groups]  int8
    row_scales  [..., outputs, 1]       float32

A scale that a file shares between rows, for a block or for the whole tensor, is repeated for each. So rows can be cut
apart and put together freely.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

import torch

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.tensors import TensorType

PartName = Literal["values", "scales", "zeros", "row_scales", "order"]
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by their codes
EXPONENT_BIAS = 127  # a scale in uint8 stands for 2 ** (scale - EXPONENT_BIAS)


class Element(Enum):
    INT8 = "int8"
    FP8 = "fp8"  # e4m3
    INT4 = "int4"  # -8 to 7
    FP4 = "fp4"  # e2m1, as its code from 0 to 15

    @property
    def bits(self) -> int:
        return 4 if self in (Element.INT4, Element.FP4) else 8

    @property
    def dtype(self) -> torch.dtype:
        """The type of a value that is not packed."""
        return torch.float8_e4m3fn if self is Element.FP8 else torch.int8

    @property
    def largest(self) -> float:
        return {Element.INT8: 127.0, Element.FP8: 448.0, Element.INT4: 7.0, Element.FP4: 6.0}[self]


@dataclass(frozen=True)
class Format:
    element: Element
    group: int | None = None  # of inputs. None has no `scales`, and is for 8 bits with `row_scales` alone.
    scale_dtype: torch.dtype = torch.float32  # a float of 8 to 32 bits, or uint8 for a bare exponent
    has_zeros: bool = False
    has_row_scales: bool = False
    rounds_activations: bool = False  # whether it was made for products of two 8-bit operands

    @classmethod
    def by_row(cls, element: Element, rounds_activations: bool = False) -> "Format":
        """Returns the format of 8-bit values with one scale for each output."""
        return cls(element, has_row_scales=True, rounds_activations=rounds_activations)

    def __post_init__(self) -> None:
        assert self.group or (self.element.bits == 8 and self.has_row_scales and not self.has_zeros)

    def __str__(self) -> str:
        return f"{self.element.value} in groups of {self.group}" if self.group else self.element.value

    @property
    def part_names(self) -> tuple[PartName, ...]:
        return tuple(self.part_types((1, 1)))

    def part_types(self, shape: tuple[int, ...]) -> dict[PartName, TensorType]:
        """Returns the type of each part of a matrix `[..., outputs, inputs]`."""
        *rows, inputs = shape
        types: dict[PartName, TensorType] = {"values": TensorType(shape, self.element.dtype)}
        if self.group:
            types["scales"] = TensorType((*rows, ceil_div(inputs, self.group)), self.scale_dtype)
        if self.has_zeros:
            types["zeros"] = types["scales"].to(torch.int8)
        if self.has_row_scales:
            types["row_scales"] = TensorType((*rows, 1), torch.float32)
        return types


@dataclass(frozen=True)
class Stored:
    """How a checkpoint holds one of its module's weights."""

    format: Format
    transposed: bool = False  # the module has it as `[..., inputs, outputs]`. The parts never are.
    # Where groups are not runs of inputs, the columns of `values` are sorted by group, and a further part, `order`
    # `[..., inputs]` in int32, gives each column's input. This names the weight to read it from: the first that has
    # the same order, so that products which share their input and their order can be fused.
    order_of: str | None = None
