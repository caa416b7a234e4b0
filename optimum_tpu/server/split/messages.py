"""What a front end and the engine's process say to each other. A front end numbers its sequences."""

from dataclasses import dataclass

from optimum_tpu.engine.request import Request, Update
from optimum_tpu.server.metrics import RequestEvent
from optimum_tpu.server.settings import Settings

HEARTBEAT_SECONDS = 0.25  # the longest time between two `News`


@dataclass(frozen=True)
class Announce:
    pickled_info: bytes  # a `ModelInfo`. Its tokenizer is large, so it is pickled once for all, off the event loop.


@dataclass(frozen=True)
class Open:
    """The engine takes requests. The answer is `Opened`."""


@dataclass(frozen=True)
class News:
    """The engine's updates for a front end, and its health. It is sent even without updates, as a heartbeat."""

    updates: list[tuple[int, Update]]  # each with its sequence's number
    failing: bool
    stalled_seconds: float


@dataclass(frozen=True)
class MetricsText:
    text: bytes


@dataclass(frozen=True)
class Opened:
    pass


@dataclass(frozen=True)
class Submit:
    numbers: range
    requests: list[Request]


@dataclass(frozen=True)
class Cancel:
    numbers: list[int]


@dataclass(frozen=True)
class RenderMetrics:
    """Asks for the metrics. The answers, `MetricsText`, come in the order of asking."""


ToFrontEnd = Settings | Announce | Open | News | MetricsText  # the settings come first
ToEngine = Opened | Submit | Cancel | RenderMetrics | RequestEvent
