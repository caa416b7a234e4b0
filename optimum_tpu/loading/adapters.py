"""The LoRA adapters that requests choose among: the room that a model has for them, and which is in which slot."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.lora.adapter import Adapter
from optimum_tpu.checkpoint.lora.factors import Factors, factors_of, only_merged
from optimum_tpu.errors import CheckpointError, InvalidInputError
from optimum_tpu.graph.adapters import AdapterSlots, factor_name
from optimum_tpu.graph.ir import Graph
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.adapters import adaptable
from optimum_tpu.graph.passes.latents import cache_latents
from optimum_tpu.loading.placement import Read
from optimum_tpu.options import AdapterSource, LoadOptions

_SPARE_RANK = 16  # of the slots, if no adapter and no option says more
Changes = Mapping[str, Factors]  # one adapter's, by the name of their weight


def repository_of(source: AdapterSource, options: LoadOptions) -> Repository:
    return Repository(source.model_id, replace(options, revision=source.revision, subfolder=None))


def read_named(module: Any, options: LoadOptions) -> dict[str, Changes]:
    """Reads the adapters that the options name."""
    named: dict[str, Changes] = {}
    for source in options.adapter_sources:
        repository = repository_of(source, options)
        named[source.name] = factors_of(Adapter.saved_in(repository), source.name, module)
        repository.save_ref()
    return named


@dataclass(frozen=True)
class AdapterTable:
    """A model's slots for adapters, and what is in each. It never changes: another adapter makes another table."""

    slots: AdapterSlots
    shapes: Mapping[str, tuple[int, int]]  # the outputs and inputs of each weight that an adapter could change
    used_weights: frozenset[str]  # by the text model. A change to any other, as in a vision tower, has no effect.
    names: tuple[str | None, ...]  # of each slot's adapter
    changes: Mapping[str, Changes]  # by those names

    @classmethod
    def of(cls, named: Mapping[str, Changes], graph: Graph, devices: int, options: LoadOptions) -> "AdapterTable":
        """Makes room for the named adapters. With `max_loras`, any product can also be the target of a later one."""
        shapes = adaptable(graph)
        targets = {name for changes in named.values() for name in changes if name in shapes}
        if options.max_loras:  # but not a latent's projection, which would cost the latent cache
            targets.update(adaptable(cache_latents(graph, devices)))
        ranks = [len(factors.down) for changes in named.values() for factors in changes.values()]
        rank = options.max_lora_rank or max(*ranks, _SPARE_RANK if options.max_loras else 0, 1)
        slots = AdapterSlots(options.max_loras or len(named), rank, frozenset(targets))
        used_weights = frozenset(node.name for node in graph.find(Op.WEIGHT))
        table = cls(slots, shapes, used_weights, (None,) * slots.count, {})
        for name, changes in named.items():
            table = table.with_adapter(name, changes)
        return table

    @property
    def slot_of(self) -> dict[str, int]:
        return {name: slot for slot, name in enumerate(self.names, 1) if name is not None}

    def with_adapter(self, name: str, changes: Changes) -> "AdapterTable":
        """Puts an adapter in the place of its namesake, or else in a free slot. Raises if it does not fit."""
        changes = {target: factors for target, factors in changes.items() if target in self.used_weights}
        if not changes:
            raise CheckpointError(f"the adapter {name!r} changes nothing that the model's text passes through")
        for target, factors in changes.items():
            self._check(name, target, factors)
        if name not in self.names and None not in self.names:
            raise InvalidInputError(
                f"there is room for {self.slots.count} adapters (max_loras), and no more for {name!r}: "
                "delete one, or load the model with a larger max_loras"
            )
        names = list(self.names)
        names[names.index(name if name in names else None)] = name
        return replace(self, names=tuple(names), changes={**self.changes, name: changes})

    def without(self, names: Collection[str]) -> "AdapterTable":
        changes = {name: changes for name, changes in self.changes.items() if name not in names}
        return replace(self, names=tuple(None if x in names else x for x in self.names), changes=changes)

    def _check(self, name: str, target: str, factors: Factors) -> None:
        if target not in self.shapes:
            raise only_merged(name, f"it changes {target}")
        outputs, inputs = self.shapes[target]
        rank = len(factors.down)
        if factors.down.shape != (rank, inputs) or factors.up.shape != (outputs, rank):
            raise CheckpointError(f"the adapter {name!r} does not fit {target}: it was made for another base model")
        if rank > self.slots.rank:
            raise InvalidInputError(
                f"the adapter {name!r} has rank {rank}, and there is room for {self.slots.rank}: "
                "load the model with a larger max_lora_rank"
            )
        if target not in self.slots.targets:
            raise InvalidInputError(
                f"the model was loaded with no room for an adapter of {target}: name {name!r} in lora_adapters"
            )

    @property
    def matrix_names(self) -> set[str]:
        """The names under which the graph reads what `matrix` gives."""
        return {factor_name(target, factor) for target in self.slots.targets for factor in ("lora_A", "lora_B")}

    def added_to(self, read_weights: Read) -> Read:
        """Returns a reader that gives the adapters' matrices as well as the module's own tensors."""
        own = self.matrix_names
        return lambda name, part: self.matrix(name) if name in own else read_weights(name, part)

    def matrix(self, name: str) -> Tensor:
        """Returns one of a target's two matrices, with every slot's part of it."""
        target, _, factor = name.rpartition(":")
        outputs, inputs = self.shapes[target]
        is_down = factor == "lora_A"
        rows = torch.zeros(self.slots.count, self.slots.rank, inputs if is_down else outputs)
        for slot, adapter in enumerate(self.names):
            if adapter is not None and (factors := self.changes[adapter].get(target)):
                rows[slot, : len(factors.down)] = factors.down if is_down else factors.up.T
        return rows.flatten(0, 1) if is_down else rows.flatten(0, 1).T
