"""What a layer keeps between steps, and for how long."""

from dataclasses import dataclass
from math import prod

import torch

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.mixing import MixingLayer


@dataclass(frozen=True)
class AllTokens:
    """An entry for every token, in pages: arrays `[pages, page size, ...]`, found through `Batch.table`."""


@dataclass(frozen=True)
class PerSequence:
    """One entry for a sequence of any length: arrays `[slots, ...]`, found through `Batch.read_slots`."""


Retention = AllTokens | PerSequence


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]  # of one entry, on one device
    dtype: torch.dtype


@dataclass(frozen=True)
class StateSpec:
    """A layer's state. The layers of one retention form a group, with one pool and one table."""

    retention: Retention
    arrays: tuple[ArraySpec, ...]
    layout: str = ""  # tells apart kernels that fill arrays of one shape in different ways, and so cannot share them

    @property
    def entry_bytes(self) -> int:
        """The size of one token's or one sequence's entries."""
        return sum(prod(array.shape) * array.dtype.itemsize for array in self.arrays)


@dataclass(frozen=True)
class Stateful:
    """The settings of `Op.MIX_WITH_STATE`: a layer that has been handed its state and the step's `Batch`."""

    layer: MixingLayer
    arrays: int  # in its state

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(f"state{index}" for index in range(self.arrays))

    @property
    def input_names(self) -> tuple[str, ...]:
        return (*self.layer.input_names, *self.state_names, *(f"batch.{name}" for name in Batch._fields))
