"""A saved matrix in the form that `graph.formats` describes, whatever its file format."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.errors import CheckpointError
from optimum_tpu.graph.formats import EXPONENT_BIAS, FP4_VALUES, Element, Format, PartName

Parts = Mapping[PartName, Callable[[], Tensor]]
_ROWS_AT_ONCE = 1024  # that are held in float32 while a matrix is expanded


@dataclass(frozen=True)
class Matrix:
    """A quantized matrix, or a stack of them. Each part is read and unpacked only when it is asked for."""

    format: Format
    shape: tuple[int, ...]  # `[..., outputs, inputs]`
    parts: Parts  # those of the format, and `order` if the columns are sorted by group
    transposed: bool = False  # its plain weight is `[..., inputs, outputs]`
    has_other_values: bool = False  # than its element can hold, as in fp8 with 5 bits of exponent
    # Gives the same plain weight with the other meaning of `transposed`, where the files do not say which is meant.
    turned: Callable[[], "Matrix"] | None = None

    @property
    def is_compact(self) -> bool:
        """Whether it can stay quantized. With a scale for each input, its parts would be larger than its weight."""
        return not self.has_other_values and self.format.group != 1

    @property
    def plain_shape(self) -> tuple[int, ...]:
        *stack, outputs, inputs = self.shape
        return (*stack, inputs, outputs) if self.transposed else self.shape

    def read(self, part: PartName) -> Tensor:
        """Returns a part in the format's own type. It may have been given with a size of 1 for what it shares."""
        tensor = self.parts[part]()
        if part == "order":
            return tensor.to(torch.int32).expand(*self.shape[:-2], self.shape[-1])
        if part == "values" and self.has_other_values:
            return tensor
        wanted = self.format.part_types(self.shape)[part]
        return tensor.to(wanted.dtype).expand(wanted.shape)

    def expanded(self, dtype: torch.dtype) -> Tensor:
        """Returns the plain weight."""
        *stack, outputs, _ = self.shape
        parts = {part: self.read(part) for part in self.format.part_names}
        order = self.read("order") if "order" in self.parts else None
        result = torch.empty(self.shape, dtype=dtype)
        for *index, start in itertools.product(*map(range, stack), range(0, outputs, _ROWS_AT_ONCE)):
            rows: tuple[int | slice, ...] = (*index, slice(start, start + _ROWS_AT_ONCE))
            product = _multiplied(self.format, {part: tensor[rows] for part, tensor in parts.items()})
            result[rows] = product if order is None else product[:, order[tuple(index)].argsort()]
        return result.mT if self.transposed else result

    def sorted_by_group(self, groups: Tensor, name: str) -> "Matrix":
        """Returns the matrix whose inputs are in the groups `[inputs]`, which the files hold under `name`."""
        size = self.format.group
        inputs = self.shape[-1]
        assert size
        in_order, order = groups.long().sort(stable=True)
        if not torch.equal(in_order, torch.arange(inputs) // size):
            raise CheckpointError(
                f"the checkpoint's {name} does not put {inputs} inputs in {ceil_div(inputs, size)} groups of {size}"
            )
        if torch.equal(order, torch.arange(inputs)):
            return self
        parts: Parts = {"values": lambda: self.read("values").index_select(-1, order), "order": lambda: order}
        return replace(self, parts={**self.parts, **parts})


def scales_as_floats(scales: Tensor) -> Tensor:
    """Returns scales in float32. Bytes are bare exponents."""
    return torch.exp2(scales.float() - EXPONENT_BIAS) if scales.dtype == torch.uint8 else scales.float()


def _multiplied(format: Format, parts: Mapping[PartName, Tensor]) -> Tensor:
    """Returns `[rows, inputs]` in float32 from the parts of those rows."""
    values = parts["values"]
    product = (
        torch.tensor(FP4_VALUES)[values.int()] if format.element is Element.FP4 else values.to(torch.float32, copy=True)
    )
    if format.group:
        group_of_column = torch.arange(values.shape[-1]) // format.group
        if format.has_zeros:
            product -= parts["zeros"].index_select(-1, group_of_column)
        product *= scales_as_floats(parts["scales"]).index_select(-1, group_of_column)
    if format.has_row_scales:
        product *= parts["row_scales"]
    return product
