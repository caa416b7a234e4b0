"""Google Cloud's TPU slices: their names, their shapes, and their chips' published figures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod

from optimum_tpu.errors import InvalidInputError


@dataclass(frozen=True)
class Generation:
    name: str  # as the compiler knows it
    device_kind: str  # as JAX reports it
    prefix: str  # of Google Cloud's accelerator types
    machine: str  # of its machine types
    counted_per_chip: int  # a slice's name counts cores in some generations, and chips in others
    devices_per_chip: int
    usable_gib: float  # of a device's memory, as the compiler reports it
    vmem_mib: int  # of a core's own memory, which holds a kernel's blocks
    gigabytes_per_second: int  # of a chip
    topologies: dict[int, str] = field(compare=False)  # by chips


_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
GENERATIONS = (
    Generation("v4", "TPU v4", "v4", "ct4p", 2, 1, 30.75, 16, 1230, _CUBIC),
    Generation("v5e", "TPU v5 lite", "v5litepod", "ct5lp", 1, 1, 15.75, 128, 820, _FLAT),
    Generation("v5p", "TPU v5", "v5p", "ct5p", 2, 1, 95.74, 64, 2765, _CUBIC),
    Generation("v6e", "TPU v6 lite", "v6e", "ct6e", 1, 1, 31.25, 128, 1640, _FLAT),
    Generation("tpu7x", "TPU7x", "tpu7x", "tpu7x", 2, 2, 94.75, 64, 7380, _CUBIC),
)


def vmem_bytes(device_kind: str) -> int:
    """Returns the size of a core's VMEM. A chip that is not listed is taken to have the smallest."""
    sizes = {kind: x.vmem_mib for x in GENERATIONS for kind in (x.device_kind, f"TPU {x.name}")}
    return sizes.get(device_kind, min(sizes.values())) * 2**20


def require_a_block(count: int, places: Sequence[tuple[int, ...]]) -> None:
    """Raises unless the first `count` devices, which have these coordinates, fill a block. A mesh needs them to."""

    def fill_a_block(first: int) -> bool:
        return prod(max(axis) - min(axis) + 1 for axis in zip(*places[:first])) == first

    if not fill_a_block(count):
        counts = ", ".join(str(first) for first in range(1, len(places) + 1) if fill_a_block(first))
        raise InvalidInputError(f"tensor_parallel is {count}, but this TPU's devices form a mesh only as {counts}")


@dataclass(frozen=True)
class Slice:
    generation: Generation
    chips: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        """Takes an accelerator type such as `v5litepod-8` or `v5e-8`, or a machine type such as `ct6e-standard-4t`."""
        machine = re.fullmatch(r"(\w+)-(?:standard|hightpu)-(\d{1,4})t(?:-tpu)?", name.lower())
        match = machine or re.fullmatch(r"(\w+)-(\d{1,4})", name.lower().replace("v7x", "tpu7x"))
        for generation in GENERATIONS:
            if match and match[1] in ((generation.machine,) if machine else (generation.name, generation.prefix)):
                chips, rest = divmod(int(match[2]), 1 if machine else generation.counted_per_chip)
                if rest or chips not in generation.topologies:
                    sizes = ", ".join(str(cls(generation, chips)) for chips in generation.topologies)
                    raise InvalidInputError(f"there is no {name}: the sizes are {sizes}")
                return cls(generation, chips)
        raise InvalidInputError(f"{name!r} is no TPU slice: name one like v4-8, v5e-8, v5p-8, v6e-4 or tpu7x-8")

    def __str__(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.counted_per_chip}"

    @property
    def accelerator_type(self) -> str:
        """As `gcloud` spells it."""
        return f"{self.generation.prefix}-{self.chips * self.generation.counted_per_chip}"

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def places(self) -> list[tuple[int, ...]]:
        """The coordinates of each device, in the order in which JAX lists them: the last one changes fastest."""
        sides = [int(side) for side in self.generation.topologies[self.chips].split("x")]
        return list(product(*map(range, (*reversed(sides), self.generation.devices_per_chip))))
