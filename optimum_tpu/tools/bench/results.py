"""What a workload reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """One measured figure, and what it is compared with."""

    name: str
    value: float
    unit: str
    peers: dict[str, float] = field(default_factory=dict)  # the same work done another way, in the same unit
    ceiling: float | None = None  # what the device's measured bandwidth or matrix rate allows
    details: dict[str, float] = field(default_factory=dict)  # further figures, such as a profile's shares of time
