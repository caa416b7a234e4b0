"""What operators are told besides their inputs. `ops.py` says which operator takes which."""

from dataclasses import dataclass

import numpy as np

from optimum_tpu.graph.formats import PartName


@dataclass(frozen=True)
class Input:
    name: str
    per_device: bool = False


@dataclass(frozen=True)
class Weight:
    name: str  # in the checkpoint
    trained: bool  # False for a buffer
    part: PartName | None = None  # of a quantized matrix. None is the tensor itself, expanded if need be.


class DeviceTable:
    """An array `[devices, ...]` with a row for each device, which can be compared and hashed."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = np.ascontiguousarray(values, dtype=np.int32)
        self._hash = hash((self.values.shape, self.values.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceTable) and np.array_equal(self.values, other.values)


@dataclass(frozen=True)
class Constant:
    values: tuple[float, ...]  # flattened


@dataclass(frozen=True)
class Full:
    value: float
    per_device: bool = False  # the first value of an array that the devices go on to change in their own ways


@dataclass(frozen=True)
class Mask:
    window: int | None
    chunk: int | None
    problem: str | None  # why no kernel can apply it


@dataclass(frozen=True)
class Along:
    dim: int


@dataclass(frozen=True)
class Permutation:
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    dim: int
    start: int
    stop: int
    step: int


@dataclass(frozen=True)
class Experts:
    count: int  # as an id, it stands for an expert on another device
    width: int  # of an expert's hidden layer, from which the sharding plan follows
    down: bool = False  # whether the product is the one that leaves the hidden layer
    share: float = 1.0  # the fraction of the experts that one token is routed to
    divisible: bool = True  # whether devices may share an expert, each with some of its hidden units
    tuned: bool = True  # whether a tuned kernel may compute the product


@dataclass(frozen=True)
class Output:
    index: int
    per_device: bool
