"""Where a device's time goes, from JAX's profiler."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from optimum_tpu.errors import DeviceError

_QUANTIZED = "quantized_product"  # begins the name of each format's kernel


def profile(work: Callable[[], object], top: int = 12) -> dict[str, float]:
    """Runs `work`, and returns the shares of one device's time that it is idle and in its costliest kernels.

    The time runs from the first kernel to the last. The kernels of quantized products are also given as one sum.
    """
    on_cpu = jax.default_backend() == "cpu"
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 1 if on_cpu else 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = sorted((event.start_ns, event.end_ns, event.name) for event in _kernels(data.planes, on_cpu))
    if not events:
        raise DeviceError("JAX's profiler saw no kernel on this device: run without --profile")
    spent: dict[str, float] = defaultdict(float)
    idle = 0.0
    began = events[0][0]
    reached = began
    for start, end, name in events:  # where kernels overlap, as a loop and its body do, the first has the time
        kind = re.sub(r"[._]+\d+$", "", name)[:60]
        spent[kind] += max(0, end - max(start, reached))
        idle += max(0, start - reached)
        reached = max(reached, end)
    costliest = sorted(spent.items(), key=lambda item: -item[1])[:top]
    if quantized := sum(time for kind, time in spent.items() if kind.startswith(_QUANTIZED)):
        costliest.insert(0, (f"{_QUANTIZED}*", quantized))
    return {name: time / (reached - began) for name, time in [("idle", idle), *costliest]}


def _kernels(planes: Any, on_cpu: bool) -> list[Any]:
    plane = next((plane for plane in planes if plane.name.startswith("/host:CPU" if on_cpu else "/device:")), None)
    lines = plane.lines if plane else []
    if on_cpu:
        return [event for line in lines for event in line.events if "hlo_op" in dict(event.stats)]
    return [event for line in lines if line.name.startswith(("Stream", "XLA Ops")) for event in line.events]
