"""Google Cloud's TPU slices: their names, their shapes, and their chips' published figures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod

from optimum_tpu.errors import InvalidInputError


@dataclass(frozen=True)
class Generation:
    """A kind of TPU chip."""

    name: str  # as the compiler knows it
    device_kind: str  # as JAX reports it
    accelerator_prefix: str  # of Google Cloud's accelerator types
    machine_prefix: str  # of its machine types
    counted_per_chip: int  # a slice's name counts cores in some generations, and chips in others
    devices_per_chip: int
    usable_gib: float  # of a device's memory, as the compiler reports it
    vmem_mib: int  # of a core's own memory, which holds a kernel's blocks
    gigabytes_per_second: int  # of a chip
    topologies: dict[int, str] = field(compare=False)  # by chips


_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
GENERATIONS = (
    Generation(
        name="v4",
        device_kind="TPU v4",
        accelerator_prefix="v4",
        machine_prefix="ct4p",
        counted_per_chip=2,
        devices_per_chip=1,
        usable_gib=30.75,
        vmem_mib=16,
        gigabytes_per_second=1230,
        topologies=_CUBIC,
    ),
    Generation(
        name="v5e",
        device_kind="TPU v5 lite",
        accelerator_prefix="v5litepod",
        machine_prefix="ct5lp",
        counted_per_chip=1,
        devices_per_chip=1,
        usable_gib=15.75,
        vmem_mib=128,
        gigabytes_per_second=820,
        topologies=_FLAT,
    ),
    Generation(
        name="v5p",
        device_kind="TPU v5",
        accelerator_prefix="v5p",
        machine_prefix="ct5p",
        counted_per_chip=2,
        devices_per_chip=1,
        usable_gib=95.74,
        vmem_mib=64,
        gigabytes_per_second=2765,
        topologies=_CUBIC,
    ),
    Generation(
        name="v6e",
        device_kind="TPU v6 lite",
        accelerator_prefix="v6e",
        machine_prefix="ct6e",
        counted_per_chip=1,
        devices_per_chip=1,
        usable_gib=31.25,
        vmem_mib=128,
        gigabytes_per_second=1640,
        topologies=_FLAT,
    ),
    Generation(
        name="tpu7x",
        device_kind="TPU7x",
        accelerator_prefix="tpu7x",
        machine_prefix="tpu7x",
        counted_per_chip=2,
        devices_per_chip=2,
        usable_gib=94.75,
        vmem_mib=64,
        gigabytes_per_second=7380,
        topologies=_CUBIC,
    ),
)
_MACHINE_TYPE = re.compile(r"(\w+)-(?:standard|hightpu)-(\d{1,4})t(?:-tpu)?")
_ACCELERATOR_TYPE = re.compile(r"(\w+)-(\d{1,4})")


def vmem_bytes(device_kind: str) -> int:
    """Returns the size of a core's VMEM. A chip that is not listed is taken to have the smallest."""
    for generation in GENERATIONS:
        if device_kind in (generation.device_kind, f"TPU {generation.name}"):
            return generation.vmem_mib * 2**20
    return min(generation.vmem_mib for generation in GENERATIONS) * 2**20


def require_a_block(count: int, places: Sequence[tuple[int, ...]]) -> None:
    """Raises unless the first `count` devices, which have these coordinates, fill a block. A mesh needs them to."""

    def fill_a_block(first: int) -> bool:
        sides = [max(axis) - min(axis) + 1 for axis in zip(*places[:first])]
        return prod(sides) == first

    if not fill_a_block(count):
        counts = ", ".join(str(first) for first in range(1, len(places) + 1) if fill_a_block(first))
        raise InvalidInputError(f"tensor_parallel is {count}, but this TPU's devices form a mesh only as {counts}")


@dataclass(frozen=True)
class Slice:
    """Chips of one generation that are rented together."""

    generation: Generation
    chips: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        """Parses an accelerator type such as `v5litepod-8` or `v5e-8`, or a machine type such as `ct6e-standard-4t`."""
        machine = _MACHINE_TYPE.fullmatch(name.lower())
        accelerator = _ACCELERATOR_TYPE.fullmatch(name.lower().replace("v7x", "tpu7x"))
        for generation in GENERATIONS:
            if machine and machine[1] == generation.machine_prefix:
                chips = float(machine[2])
            elif accelerator and accelerator[1] in (generation.name, generation.accelerator_prefix):
                chips = int(accelerator[2]) / generation.counted_per_chip
            else:
                continue
            if chips not in generation.topologies:
                sizes = ", ".join(str(cls(generation, size)) for size in generation.topologies)
                raise InvalidInputError(f"there is no {name}: the sizes are {sizes}")
            return cls(generation, int(chips))
        raise InvalidInputError(f"{name!r} is no TPU slice: name one like v4-8, v5e-8, v5p-8, v6e-4 or tpu7x-8")

    def __str__(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.counted_per_chip}"

    @property
    def accelerator_type(self) -> str:
        """The name as `gcloud` spells it."""
        return f"{self.generation.accelerator_prefix}-{self.chips * self.generation.counted_per_chip}"

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def usable_bytes(self) -> int:
        """The memory of all its devices."""
        return int(self.devices * self.generation.usable_gib * 2**30)

    @property
    def places(self) -> list[tuple[int, ...]]:
        """The coordinates of each device, in the order in which JAX lists them: the last one changes fastest."""
        sides = [int(side) for side in self.generation.topologies[self.chips].split("x")]
        sizes = [*reversed(sides), self.generation.devices_per_chip]
        return list(product(*(range(size) for size in sizes)))
