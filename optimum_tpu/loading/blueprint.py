"""All that can be decided from a model's structure, before any weight is fetched: its graph, its sizes, its limits."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.executor.stages import Stages
from optimum_tpu.graph.capture import rotary
from optimum_tpu.graph.formats import Stored
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.passes.narrow_cache import ScalesOf
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.passes.state import find_layout
from optimum_tpu.kernels.protocol import Platform
from optimum_tpu.loading import memory
from optimum_tpu.loading.adapters import AdapterTable, read_named
from optimum_tpu.loading.forms import Forms
from optimum_tpu.loading.kernel_check import check_kernels
from optimum_tpu.loading.verdicts import Verdict
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes.hosts import Hosts
from optimum_tpu.runtimes.protocol import Runtime

logger = logging.getLogger(__name__)
_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_UNSTATED_CONTEXT = 4096


def stated_dtype(config: Any) -> torch.dtype:
    dtype = config.dtype or config.get_text_config().dtype or torch.float32
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def choose_dtype(config: Any, options: LoadOptions, platform: Platform) -> torch.dtype:
    if options.dtype not in (None, "auto"):
        dtype = getattr(torch, str(options.dtype))
    elif platform == "cpu":  # where 16 bits speed up a batch, but not one sequence
        dtype = torch.float32
    else:
        dtype = stated_dtype(config)
    if dtype == torch.float16 and platform == "tpu":
        logger.warning("A TPU has no float16 arithmetic, so the model runs in bfloat16.")
        return torch.bfloat16
    return dtype if dtype in (torch.float32, torch.float16) else torch.bfloat16


@dataclass(frozen=True)
class Blueprint:
    """A model's graphs and sizes on some devices, without its weights."""

    runtime: Runtime
    options: LoadOptions
    forms: Forms
    parts: Parts
    memory: memory.Memory
    adapters: AdapterTable | None  # those that the model starts with, if it has room for any
    has_head: bool = True
    verdicts: tuple[Verdict, ...] = ()  # on the tuned kernels, once they are checked

    @classmethod
    def of(
        cls,
        module: Any,
        runtime: Runtime,
        options: LoadOptions,
        context: int,
        edited: bool = False,
        cache_scales: ScalesOf | None = None,
        latents: bool = True,
        stored: Mapping[str, Stored] | None = None,
    ) -> "Blueprint":
        """Draws up the blueprint of a skeleton. `edited` says that it may differ from what its config describes.

        `stored` has the weights that the checkpoint holds quantized, by the module's names.
        """
        forms = Forms(
            module=module,
            context=context,
            edited=edited,
            devices=runtime.devices,
            aligned=runtime.platform == "tpu",
            rounding=options.rounding,
            cache_dtype=options.cache_dtype,
            cache_scales=cache_scales,
            latents=latents,
            stored=stored or {},
        )
        graph = forms.captured()
        table = None
        if options.adapter_sources or options.max_loras:
            table = AdapterTable.of(read_named(module, options), graph, runtime.devices, options)
            forms = replace(forms, adapters=table.slots)
        parts = forms.parts(graph)
        if options.kernels == "portable":
            parts = parts.untuned(parts.kernel_layers)
        return cls(runtime, options, forms, parts, memory.measure(parts, runtime, options, context), table)

    def with_checked_kernels(self, hosts: Hosts | None) -> "Blueprint":
        """Tries the tuned kernels on the devices, and returns the blueprint without those that fail.

        The portable path lays its cache out in another way. So after a failure the sizes are reckoned again, and the
        other kernels are checked at those.
        """
        verdicts = check_kernels(self.parts.kernel_layers, self.runtime, self.limits, hosts)
        failed = {layer: verdict for layer, verdict in verdicts.items() if verdict.problem}
        if not failed:
            return replace(self, verdicts=tuple(verdicts.values()))
        parts = self.parts.untuned(failed)
        paging = replace(self.memory.paging, layout=find_layout(parts.layers, self.runtime.state))
        rest = replace(self, parts=parts, memory=replace(self.memory, paging=paging)).with_checked_kernels(hosts)
        return replace(rest, verdicts=(*failed.values(), *rest.verdicts))

    @property
    def context(self) -> int:
        return self.forms.context

    @property
    def attention_paths(self) -> list[str]:
        """The names of the kernels that compute the attention layers."""
        layers = (layer for layer in self.parts.kernel_layers if isinstance(layer, Attention))
        return sorted(set(map(self.runtime.kernel_name, layers)))

    @cached_property
    def limits(self) -> Limits:
        """The sizes that the engine will run at. Reading this raises if the model does not fit."""
        limits = memory.choose_limits(self.parts, self.memory, self.runtime, self.options, self.context)
        return replace(limits, has_head=self.has_head)

    @cached_property
    def stages(self) -> Stages:
        return Stages(self.parts, self.limits, self.runtime.state, partial(self.forms.layers, self.parts))


def choose_context(module: Any, options: LoadOptions) -> int:
    """Returns the longest sequence that the model allows. RoPE that changes with the length is set for this one."""
    context, origin = _stated_context(module, options.max_total_tokens or _UNSTATED_CONTEXT)
    if (options.max_total_tokens or 0) > context:
        raise InvalidInputError(
            f"max_total_tokens is {options.max_total_tokens}, but the model's limit is {context} ({origin})"
        )
    switch = rotary.switch_length(module)
    if switch is None or switch >= context:
        return context
    if not options.max_total_tokens:
        logger.warning(
            f"Sequences are limited to {switch} tokens, past which the model's RoPE changes. Set max_total_tokens "
            f"(--max-total-tokens) for up to {context}: short sequences then get the RoPE of long ones too."
        )
    return max(switch, options.max_total_tokens or 0)


def _stated_context(module: Any, default: int) -> tuple[int, str]:
    """Returns the length that the config and its RoPE allow, and the setting that it comes from."""
    config = module.config.get_text_config()
    setting = next((name for name in _CONTEXT_NAMES if getattr(config, name, None)), _CONTEXT_NAMES[0])
    stated = getattr(config, setting, None)
    context = stated if stated and stated > 0 else default
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":  # model cards add YaRN to a config and leave its length as it was
        original = rope.get("original_max_position_embeddings", context)
        context = max(context, int(original * (rope.get("factor") or 1)))
    if (stretched := rotary.stretched_length(module)) > context:
        return stretched, f"{setting} times the factor of its dynamic RoPE"
    return context, setting
