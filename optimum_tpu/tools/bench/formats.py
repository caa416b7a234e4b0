"""The workloads of quantized weights: the model in each format, beside the plain one."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.tools.bench.device import Rates
from optimum_tpu.tools.bench.engine import EngineWorkloads, Profiler
from optimum_tpu.tools.bench.request_sets import RequestSet, request_sets_for
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.subject import Subject

_FP8_BY_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


def compare(
    workload: str, subject: Subject, dtype: torch.dtype, rates: Rates, profiler: Profiler | None
) -> Iterator[Result]:
    """Loads the model plain and then in each format, one at a time. `int8` is one format, and one sequence alone."""

    def measure(variant: Subject) -> Iterator[Result]:
        with closing(variant.load()) as loaded:
            bench = EngineWorkloads(loaded, rates, profiler)
            if workload == "quantized":
                yield from _figures(loaded, bench)
            else:
                yield bench.throughput(_one_sequence(loaded))

    plain = _stored_as(subject, None) if subject.is_shape else _rounded(subject, None)
    plain_name = "as published" if plain.is_quantized else str(dtype)
    plain_values = {}
    for result in measure(plain):
        plain_values[result.name] = result.value
        if workload == "quantized":
            yield replace(result, name=f"{plain_name}, {result.name}")
    variants = _variants(subject) if workload == "quantized" else {"int8": _rounded(plain, "int8")}
    for name, variant in variants.items():
        for result in measure(variant):
            yield replace(result, name=f"{name}, {result.name}", peers={plain_name: plain_values[result.name]})


def _variants(subject: Subject) -> dict[str, Subject]:
    """Returns the formats to compare, by name. Only a shape can pose as a checkpoint of any format."""
    if not subject.is_shape:
        return {quantize: _rounded(subject, quantize) for quantize in ("int8", "fp8", "int4")}
    if subject.is_quantized:
        return {"as published": _rounded(subject, None)}
    return {
        "fp8 by blocks": _stored_as(subject, _FP8_BY_BLOCKS),
        "4 bits": _stored_as(subject, _GPTQ),
        "fp8 by channel": _rounded(subject, "fp8"),
    }


def _rounded(subject: Subject, quantize: str | None) -> Subject:
    return replace(subject, options=replace(subject.options, quantize=quantize))


def _stored_as(shape: Subject, quantization_config: dict[str, Any] | None) -> Subject:
    return replace(_rounded(shape, None), overrides={"quantization_config": quantization_config})


def _figures(loaded: Loaded, bench: EngineWorkloads) -> Iterator[Result]:
    """Measures the weights, one sequence, a batch that decodes, and prefill. They need steps of few sizes."""
    yield Result("weights", loaded.weight_bytes / 2**20, "MiB")
    one_sequence = _one_sequence(loaded)
    (prompt,) = one_sequence.prompts
    sequences, context = bench.decode_size
    bench.compile_greedy([sequences * context, bench.prefill_size, prompt, sequences, 1])
    yield bench.throughput(one_sequence)
    yield bench.decode_after(sequences, context)
    yield from bench.prefill()


def _one_sequence(loaded: Loaded) -> RequestSet:
    return request_sets_for(loaded.runtime.platform)["one"]
