"""The workloads of people who train: a batch over several adapters, and new weights in place."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from optimum_tpu.api.model import Model
from optimum_tpu.arithmetic import round_down
from optimum_tpu.checkpoint.lora.adapter import Adapter
from optimum_tpu.checkpoint.tensors import HeldTensors
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.runtimes.protocol import Runtime
from optimum_tpu.tools.bench.device import Rates
from optimum_tpu.tools.bench.engine import EngineWorkloads, Profiler
from optimum_tpu.tools.bench.request_sets import seconds
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.subject import Subject

_ADAPTERS = 8
_RANK = 16
_REPEATS = 3


def adapters(subject: Subject, rates: Rates, profiler: Profiler | None) -> Iterator[Result]:
    """Measures a batch that decodes over adapters of every product, beside a model that has no room for any."""

    def decode(loaded: Loaded, names: list[str]) -> Result:
        bench = EngineWorkloads(loaded, rates, profiler)
        sequences, context = bench.decode_size
        bench.compile_greedy([sequences * context, sequences])
        arguments = {"adapter_names": [names[row % len(names)] for row in range(sequences)]} if names else {}
        return bench.decode_after(sequences, context, **arguments)

    with closing(subject.load()) as loaded:
        base = decode(loaded, [])
    yield replace(base, name=f"no adapters, {base.name}")
    with closing(subject.load(max_loras=_ADAPTERS, max_lora_rank=_RANK)) as loaded:
        names = [f"adapter {index}" for index in range(_ADAPTERS)]
        for name in names:
            loaded.updater.load_adapter(name, _random_adapter(loaded))
        mixed = decode(loaded, names)
    yield replace(mixed, name=f"{_ADAPTERS} adapters of rank {_RANK}, {mixed.name}", peers={"no adapters": base.value})


def _random_adapter(loaded: Loaded) -> Adapter:
    table = loaded.blueprint.adapters
    assert table
    tensors = {}
    for target in table.slots.targets:
        outputs, inputs = table.shapes[target]
        layer = target.removesuffix(".weight")
        tensors[f"{layer}.lora_A.weight"] = torch.randn(_RANK, inputs) / inputs**0.5
        tensors[f"{layer}.lora_B.weight"] = torch.randn(outputs, _RANK) / 100
    return Adapter({"lora_alpha": _RANK}, HeldTensors(tensors))


def update(subject: Subject) -> Result:
    """Measures `load_state_dict` from the host's memory, beside a copy of the same bytes that does nothing to them."""
    if subject.is_quantized:
        raise UnsupportedError("the workload `update` needs a model that is not quantized")
    with closing(subject.load()) as loaded:
        model = Model(loaded)
        shapes = loaded.blueprint.forms.module.named_parameters()
        tensors = {name: torch.full(x.shape, 0.01, dtype=x.dtype) for name, x in shapes}
        updating = min(seconds(model.load_state_dict, tensors, False) for _ in range(_REPEATS))
        copying = min(seconds(_copy, tensors, loaded.runtime) for _ in range(_REPEATS))
    gigabytes = sum(x.nbytes for x in tensors.values()) / 1e9
    return Result(f"update of {gigabytes:.1f} GB", gigabytes / updating, "GB/s", {"plain copy": gigabytes / copying})


def _copy(tensors: Mapping[str, Tensor], runtime: Runtime) -> None:
    """Gives each device an equal run of each tensor, and drops it."""
    for tensor in tensors.values():
        shares = tensor.flatten()[: round_down(tensor.numel(), runtime.devices)].view(runtime.devices, -1)
        runtime.place(b.placeholder("", shares.shape[1:], tensor.dtype, per_device=True), shares.__getitem__)
