"""The room that a graph has for LoRA adapters which requests choose among."""

from dataclasses import dataclass
from typing import Literal

Factor = Literal["lora_A", "lora_B"]


@dataclass(frozen=True)
class AdapterSlots:
    """Each target has one pair of matrices, in which the slots lie side by side, `rank` columns each.

    `lora_A` is `[slots * rank, inputs]` and `lora_B` is `[outputs, slots * rank]`. What no adapter fills is zero.
    """

    count: int
    rank: int
    targets: frozenset[str]  # the names of the weights whose products can be adapted

    @property
    def width(self) -> int:
        return self.count * self.rank


def factor_name(target: str, factor: Factor) -> str:
    """Returns the name under which the graph reads one of a target's two matrices."""
    return f"{target}:{factor}"
