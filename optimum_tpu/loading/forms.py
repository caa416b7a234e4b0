"""Takes a skeleton through capture and the passes, for the plain model or for a variant of it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import saved
from optimum_tpu.graph.adapters import AdapterSlots
from optimum_tpu.graph.capture import rotary
from optimum_tpu.graph.capture.capture import capture
from optimum_tpu.graph.formats import Stored
from optimum_tpu.graph.ir import Graph
from optimum_tpu.graph.passes.narrow_cache import ScalesOf, narrow_cache
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.variants import PLAIN, Variant

_CACHE_DTYPES = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Forms:
    """A skeleton, with all that capture and the passes need to make its graphs."""

    module: Any
    context: int  # the longest sequence that the model allows
    edited: bool  # whether the module may differ from what its config describes
    devices: int
    aligned: bool
    rounding: str | None
    cache_dtype: str | None
    cache_scales: ScalesOf | None
    latents: bool
    stored: Mapping[str, Stored]  # the weights that the checkpoint holds quantized, by the module's names
    adapters: AdapterSlots | None = None

    def captured(self, variant: Variant = PLAIN) -> Graph:
        """Captures the module. Unless it may have been edited, its config and code determine a graph that is kept."""
        module = self.module
        if self.edited or not type(module).__module__.startswith("transformers.models."):
            return capture(module, self.context, variant)
        source = Path(inspect.getfile(type(module))).read_text()
        tensors = [(name, x.dtype) for name, x in module.named_parameters()]
        rope_length = self.context if rotary.switch_length(module) else None
        config = module.config.to_json_string(use_diff=False)
        key = repr((type(module).__name__, config, tensors, source, rope_length, variant))
        return saved.remembered(key, lambda: capture(module, self.context, variant))

    def parts(self, graph: Graph) -> Parts:
        if self.cache_dtype:
            graph = narrow_cache(graph, _CACHE_DTYPES[self.cache_dtype])
        return Parts.of(
            graph,
            self.devices,
            stored=self.stored,
            rounding=self.rounding,
            aligned=self.aligned,
            latents=self.latents,
            cache_scales=self.cache_scales,
            adapters=self.adapters,
        )

    def layers(self, plain: Parts, variant: Variant) -> Graph:
        """Returns a variant's layers, which run on the weights of `plain`."""
        try:
            return self.parts(self.captured(variant)).layers_for(plain)
        except UnsupportedError as error:
            asked = "`inputs_embeds`" if variant.takes_embeddings else "hidden states"
            cause = error.__cause__ or error
            raise UnsupportedError(f"{type(self.module).__name__} cannot run with {asked}: {cause}") from error
