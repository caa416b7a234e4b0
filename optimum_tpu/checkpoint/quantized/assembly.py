"""Takes quantized matrices through transformers' conversions, which stack experts and join or cut projections.

A conversion runs on narrow stand-ins whose elements are numbered. If each row comes out whole, that tells where it
went, and every part is moved in the same way.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from optimum_tpu.checkpoint.conversions import Conversion
from optimum_tpu.checkpoint.quantized.matrix import Matrix, Parts
from optimum_tpu.errors import CheckpointError
from optimum_tpu.graph.formats import Format, PartName

_STAND_IN_INPUTS = 4  # the fewest that interleaving puts in another order


def assembled(
    conversion: Conversion, name: str, sources: Mapping[str, Matrix], shape: torch.Size, transposed: bool
) -> Matrix | None:
    """Returns the module's weight `name` as one quantized matrix, or None if its sources make none.

    The module has it in `shape`, which is `[..., inputs, outputs]` if `transposed`.
    """
    turned = {source: matrix.turned() if matrix.turned else matrix for source, matrix in sources.items()}
    *stack, rows, columns = shape
    product_shape = (*stack, columns, rows) if transposed else (*stack, rows, columns)
    for candidates in (sources, turned):
        first = candidates[conversion.first_source]
        if not all(matrix.is_compact and matrix.format == first.format for matrix in candidates.values()):
            continue
        if conversion.keeps_a_fitting_tensor and first.plain_shape == shape:
            if first.transposed == transposed:
                return first
        elif matrix := _Assembly(conversion, name, candidates, first.format, product_shape, transposed).matrix():
            return matrix
    return None


@dataclass(frozen=True)
class _Assembly:
    """A matrix `[..., outputs, inputs]` that is made of its sources' rows, which are numbered in one run."""

    conversion: Conversion
    name: str
    sources: Mapping[str, Matrix]
    format: Format
    shape: tuple[int, ...]
    transposed: bool

    def matrix(self) -> Matrix | None:
        if any(source.shape[-1] != self.shape[-1] for source in self.sources.values()):
            return None
        origins = self._origins()
        if origins is None:
            return None
        parts: Parts = {part: partial(self._gather, part) for part in self.format.part_names}
        if any("order" in source.parts for source in self.sources.values()):
            order = self._order(origins)
            if order is None:
                return None
            parts = {**parts, "order": lambda: order}
        return Matrix(self.format, self.shape, parts, self.transposed)

    @property
    def _starts(self) -> list[int]:
        """The number of each source's first row, and then the count of all rows."""
        return [0, *accumulate(prod(matrix.shape[:-1]) for matrix in self.sources.values())]

    def _origins(self) -> Tensor | None:
        """Returns the number of each of the result's rows, `[..., outputs]`, or None unless all of them are whole."""
        starts = self._starts
        numbered = torch.arange(starts[-1] * _STAND_IN_INPUTS).view(-1, _STAND_IN_INPUTS)
        stand_ins = {}
        for (name, matrix), rows in zip(self.sources.items(), numbered.tensor_split(starts[1:-1])):
            stand_in = rows.view(*matrix.shape[:-1], _STAND_IN_INPUTS)
            stand_ins[name] = stand_in.mT if matrix.transposed else stand_in
        try:
            result = self.conversion.run(stand_ins.__getitem__, self.name)[self.name]
        except CheckpointError:  # if the fault is the checkpoint's, its expanded tensors show it too
            return None
        result = result.mT if self.transposed else result
        if result.shape != (*self.shape[:-1], _STAND_IN_INPUTS) or result.dtype != numbered.dtype:
            return None
        origins = result[..., 0] // _STAND_IN_INPUTS
        is_whole = torch.equal(result, origins[..., None] * _STAND_IN_INPUTS + torch.arange(_STAND_IN_INPUTS))
        return origins if is_whole else None

    def _gather(self, part: PartName) -> Tensor:
        """Returns a part of the result. The sources are unpacked one at a time."""
        origins = self._origins()  # found again, since those of every layer would be too much to keep
        assert origins is not None
        numbers, places = origins.flatten().sort()
        starts = self._starts
        cuts = torch.searchsorted(numbers, torch.tensor(starts)).tolist()
        wanted = self.format.part_types(self.shape)[part]
        result = torch.empty(len(numbers), wanted.shape[-1], dtype=wanted.dtype)
        result_bytes = result.view(torch.uint8)  # PyTorch cannot scatter fp8
        for matrix, start, first, last in zip(self.sources.values(), starts, cuts, cuts[1:]):
            if first < last:
                rows = matrix.read(part).flatten(0, -2).index_select(0, numbers[first:last] - start)
                result_bytes.index_copy_(0, places[first:last], rows.view(torch.uint8))
        return result.view(wanted.shape)

    def _order(self, origins: Tensor) -> Tensor | None:
        """Returns the order of each resulting matrix's columns, `[..., inputs]`, or None if its rows differ in it."""
        unsorted = torch.arange(self.shape[-1], dtype=torch.int32)
        orders = [
            matrix.read("order").reshape(-1, len(unsorted))[0] if "order" in matrix.parts else unsorted
            for matrix in self.sources.values()
        ]
        distinct, choice_of_source = torch.stack(orders).unique(dim=0, return_inverse=True)
        choices = choice_of_source.repeat_interleave(torch.tensor(self._starts).diff())[origins]
        return distinct[choices[..., 0]] if bool((choices == choices[..., :1]).all()) else None
