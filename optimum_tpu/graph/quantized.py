"""The quantized product, and how its matrix lies on a device."""

from dataclasses import dataclass

import torch

from optimum_tpu.graph.formats import Format, PartName
from optimum_tpu.graph.tensors import TensorType

BLOCK = 128  # inputs whose values lie together, in a format with groups
PLANES = 4  # 4-bit values in a word. Bits `4 * p` and up of a block's word `w` hold its input `p * WORDS + w`.
WORDS = BLOCK // PLANES
INT4_OFFSET = 8  # which is added to a value before it is packed


@dataclass(frozen=True)
class Dequantize:
    """The settings of a matrix that is given by its parts. Dimension 1 of each stands for the inputs."""

    format: Format

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.format.part_names


@dataclass(frozen=True)
class QuantizedProduct:
    """One device's share of a product with a quantized matrix or, for dispatched rows, with their experts' matrices.

    Its arrays are the format's parts, laid out for kernels. Each has a first dimension more if there are experts:

        values          [outputs, inputs], or with groups [inputs / BLOCK, outputs, BLOCK bytes or WORDS of int16]
        scales, zeros   [groups, outputs]
        row_scales      [outputs]

    With groups, inputs and outputs are padded to whole blocks.
    """

    format: Format
    inputs: int
    outputs: int
    dtype: torch.dtype  # of the rows and the result
    outputs_last: bool = False  # the last two dimensions of `values` are swapped
    experts: int | None = None  # as an id, it stands for an expert on another device
    experts_per_token: int = 1
    share: float = 1.0  # the fraction of the experts that one token is routed to
    tuned: bool = True  # whether a tuned kernel may serve it

    def __str__(self) -> str:
        shape = f"{self.inputs} × {self.outputs}, {self.format}"
        return f"experts ({self.experts} of {shape})" if self.experts else f"a product ({shape})"

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("x", *self.format.part_names, *(("ids",) if self.experts else ()))

    @property
    def array_types(self) -> dict[PartName, TensorType]:
        stack: tuple[int, ...] = (self.experts,) if self.experts else ()
        parts = self.format.part_types((self.outputs, self.inputs))
        types = {name: TensorType((*stack, *x.shape[::-1]), x.dtype) for name, x in parts.items()}
        if self.format.has_row_scales:
            types["row_scales"] = TensorType((*stack, self.outputs), torch.float32)

        width = self.inputs
        dtype = self.format.element.dtype
        if self.format.group:
            stack += (self.inputs // BLOCK,)
            width, dtype = (WORDS, torch.int16) if self.format.element.bits == 4 else (BLOCK, dtype)
        matrix = (width, self.outputs) if self.outputs_last else (self.outputs, width)
        types["values"] = TensorType((*stack, *matrix), dtype)
        return types

    def output_dim(self, name: str) -> int:
        """Returns the dimension of one of the arrays that stands for the outputs."""
        return -2 if name == "values" and not self.outputs_last else -1
