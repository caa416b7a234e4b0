"""A model on its devices, as loading hands it to Python, the commands and the server."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.limits import Limits
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.executor.programs import Programs
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.tensors import dtype_name
from optimum_tpu.loading.blueprint import Blueprint
from optimum_tpu.loading.embedding_table import read_embedding
from optimum_tpu.loading.updates import Updater
from optimum_tpu.loading.verdicts import Verdict
from optimum_tpu.runtimes.protocol import Runtime


@dataclass(frozen=True)
class Loaded:
    """A running engine, with the blueprint and the configs of its model."""

    engine: Engine
    blueprint: Blueprint
    config: Any
    generation_config: GenerationConfig
    dtype: torch.dtype
    draft: "Loaded | None" = None  # the model that drafts for it
    commit: str | None = None  # of the config and the weights, if they came from the Hub
    source: Repository | None = None  # the checkpoint or the adapter that was asked for

    @property
    def limits(self) -> Limits:
        return self.engine.limits

    @property
    def runtime(self) -> Runtime:
        return self.blueprint.runtime

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """What the check at load found for each tuned kernel."""
        return self.blueprint.verdicts

    @property
    def parameter_count(self) -> int:
        return self.blueprint.parts.parameter_count

    @property
    def weight_bytes(self) -> int:
        """The size of the weights on all devices together."""
        return self.blueprint.parts.weight_bytes * self.runtime.devices

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(self.engine.adapter_slots)

    @cached_property
    def updater(self) -> Updater:
        return Updater(self.blueprint, self.engine, self._programs)

    def input_embedding(self) -> torch.nn.Embedding:
        return read_embedding(self.blueprint.forms.module, self.engine, self._programs)

    @property
    def _programs(self) -> Programs:
        assert isinstance(self.engine.executor, DeviceExecutor)
        return self.engine.executor.programs

    def warm_up(self) -> None:
        if self.draft:
            self.draft.warm_up()
        self.engine.warm_up()

    def close(self) -> None:
        self.engine.close()
        if self.draft:
            self.draft.close()

    def __str__(self) -> str:
        products = self.blueprint.parts.layers.find(Op.QUANTIZED_LINEAR)
        formats = " and ".join(sorted({str(node.settings.format) for node in products})) or dtype_name(self.dtype)
        return f"{self.runtime.devices} × {self.runtime.device_kind} ({self.runtime.name}, {formats})"
