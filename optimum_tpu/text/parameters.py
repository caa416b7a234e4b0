"""A checkpoint's `generation_config.json`, in the engine's terms."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from transformers import GenerationConfig

from optimum_tpu.engine.request import Sampling

DEFAULT_NEW_TOKENS = 256  # of the commands, where the context has room for them


def eos_token_ids(config: GenerationConfig) -> frozenset[int]:
    ids = config.eos_token_id
    return frozenset([] if ids is None else [ids] if isinstance(ids, int) else ids)


def default_sampling(config: GenerationConfig) -> Sampling:
    """What `generate()` would do with no arguments, with a fresh seed."""
    penalty = config.repetition_penalty or 1.0
    if not config.do_sample:
        return Sampling(repetition_penalty=penalty)
    return Sampling(
        temperature=1.0 if config.temperature is None else config.temperature,
        top_k=50 if config.top_k is None else config.top_k,
        top_p=1.0 if config.top_p is None else config.top_p,
        min_p=config.min_p or 0.0,
        typical_p=config.typical_p or 1.0,
        repetition_penalty=penalty,
    )


def with_parameters(parameters: Mapping[str, Any], defaults: Sampling) -> Sampling:
    """A parameter that only matters to sampling switches it on, unless another says otherwise."""
    names = {field.name for field in fields(Sampling)}
    sampling = replace(defaults, **{name: value for name, value in parameters.items() if name in names})
    if parameters.get("do_sample") is False:
        return replace(sampling, temperature=0.0)
    if "temperature" not in parameters and parameters.keys() & {"do_sample", "top_k", "top_p", "min_p", "typical_p"}:
        return replace(sampling, temperature=sampling.temperature or 1.0)
    return sampling
