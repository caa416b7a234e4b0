"""Which indices of a dimension each device holds. What does not divide is padded by repeating real indices."""

from dataclasses import dataclass

import numpy as np

from optimum_tpu.arithmetic import ceil_div, round_up
from optimum_tpu.graph.settings import DeviceTable

LANES = 128  # a TPU's grouped product does only the routed work if its widths are multiples of this
VOCABULARY_BLOCK = 32  # a word of a token mask, and a block of the search for the likeliest tokens


@dataclass(frozen=True)
class Split:
    dim: int
    table: DeviceTable  # [devices, indices on each]

    @classmethod
    def of(cls, dim: int, indices: np.ndarray) -> "Split":
        return cls(dim, DeviceTable(indices))

    @property
    def indices(self) -> np.ndarray:
        return self.table.values

    @property
    def size(self) -> int:
        """The number of indices on each device."""
        return self.indices.shape[1]


Part = Split | None  # of a tensor, on each device. None is the whole.


def evenly(size: int, devices: int, multiple: int = 1) -> np.ndarray:
    """Returns `[devices, n]`: equal runs of `range(size)`, with n a multiple of `multiple`."""
    each = round_up(ceil_div(size, devices), multiple)
    return np.arange(devices * each).clip(max=size - 1).reshape(devices, each)


def first_occurrences(indices: np.ndarray) -> np.ndarray:
    """Returns True where an index is no repeat. A sum over devices must count those alone."""
    _, places = np.unique(indices, return_index=True)
    first = np.zeros(indices.size, bool)
    first[places] = True
    return first.reshape(indices.shape)


def heads(query_heads: int, kv_heads: int, devices: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each device's query heads and key-value heads.

    With more devices than key-value heads, several devices hold the same one and share out its queries.
    """
    group = query_heads // kv_heads
    sharers = max(1, devices // kv_heads)
    device = np.arange(devices)
    own_kv_heads = evenly(kv_heads, devices) if sharers == 1 else (device[:, None] // sharers).clip(max=kv_heads - 1)
    members = evenly(group, sharers)[device % sharers]  # of the group of query heads that one key-value head serves
    own_query_heads = own_kv_heads[:, :, None] * group + members[:, None, :]
    return own_query_heads.reshape(devices, -1), own_kv_heads


@dataclass(frozen=True)
class ExpertPlan:
    """Experts are cut along their width as far as that leaves whole lanes, and dealt out from there on."""

    experts: np.ndarray  # [devices, experts on each]
    local_ids: np.ndarray  # [devices, all experts]: an expert's place on the device, or one past the last
    width: np.ndarray  # [devices, hidden units on each]
    counted: np.ndarray  # like `width`: False for padding

    @classmethod
    def of(cls, experts: int, width: int, devices: int, divisible: bool = True) -> "ExpertPlan":
        counts = range(1, devices + 1) if divisible else ()
        cuts = max((n for n in counts if devices % n == 0 and width % (n * LANES) == 0), default=1)
        group, part = np.divmod(np.arange(devices), cuts)
        dealt = evenly(experts, devices // cuts)
        units = evenly(width, cuts, LANES)
        each = dealt.shape[1]
        local_ids = np.arange(experts) - group[:, None] * each
        return cls(
            experts=dealt[group],
            local_ids=np.where((local_ids >= 0) & (local_ids < each), local_ids, each),
            width=units[part],
            counted=first_occurrences(units)[part],
        )
