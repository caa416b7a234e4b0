"""Replaces weights and adapters of a model that is running. Nothing is compiled, since no shape changes."""

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from torch import Tensor

from optimum_tpu.checkpoint.lora.adapter import Adapter
from optimum_tpu.checkpoint.lora.factors import factors_of
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.checkpoint.ties import tied_names
from optimum_tpu.checkpoint.weights import Weights
from optimum_tpu.engine.adapters import check_adapter
from optimum_tpu.engine.engine import Engine
from optimum_tpu.errors import CheckpointError, InvalidInputError, UnsupportedError
from optimum_tpu.executor.following import LeadingPrograms
from optimum_tpu.executor.programs import Programs
from optimum_tpu.graph.formats import PartName
from optimum_tpu.graph.ir import sources
from optimum_tpu.graph.ops import Op
from optimum_tpu.loading.adapters import AdapterTable
from optimum_tpu.loading.blueprint import Blueprint
from optimum_tpu.loading.placement import Read, place_weight

_AT_ONCE = 4  # arrays: while one is copied to the devices, the host fuses, cuts and rounds the next


class IncompatibleKeys(NamedTuple):
    """What PyTorch's `load_state_dict` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Updater:
    """Changes the arrays of one loaded model.

    Each method checks all that it is given before it changes anything. One thread at a time may call them.
    """

    def __init__(self, blueprint: Blueprint, engine: Engine, programs: Programs) -> None:
        self._blueprint = blueprint
        self._module = blueprint.forms.module
        self._engine = engine
        self._programs = programs
        self._adapters = blueprint.adapters
        # For each array on the devices, the names of the tensors that it is made of.
        self._ingredients = {
            array: {node.name for node in sources(recipe) if node.op is Op.WEIGHT}
            for array, recipe in blueprint.parts.weights.items()
        }

    def load_weights(self, tensors: Tensors, strict: bool) -> IncompatibleKeys:
        """Takes tensors under the module's names or the checkpoint's. Unless `strict`, some may be left out."""
        self._refuse_several_hosts()
        tied = tied_names(self._module)
        expected = self._module.state_dict().keys() & self._blueprint.parts.tensors.keys()
        try:
            weights = Weights(self._module, tensors, expected, tied, self._plain_names(expected), may_lack=True)
            keys = IncompatibleKeys(sorted(expected - weights.names), weights.unexpected_names)
            self._check_names(keys, weights.names, strict)
            self._check_tensors(weights)
        except CheckpointError as error:
            raise InvalidInputError(f"no weight was changed, since {error}") from None
        self._engine.change(partial(self._replace, weights.names, weights.read))
        return keys

    def load_adapter(self, name: str, adapter: Adapter) -> None:
        self._refuse_several_hosts()
        if self._adapters is None:
            raise UnsupportedError("the model has no room for adapters: load it with max_loras=1 or more")
        self._set_adapters(self._adapters.with_adapter(name, factors_of(adapter, name, self._module)))

    def delete_adapters(self, names: Collection[str]) -> None:
        self._refuse_several_hosts()
        for name in names:
            check_adapter(name, self._engine.adapter_slots)
        if self._adapters:
            self._set_adapters(self._adapters.without(names))

    def _set_adapters(self, table: AdapterTable) -> None:
        def replace_matrices() -> None:
            self._replace(table.matrix_names, lambda name, _: table.matrix(name))
            self._adapters = table
            self._engine.adapter_slots = table.slot_of

        self._engine.change(replace_matrices)

    def _plain_names(self, names: Collection[str]) -> set[str]:
        return {name for name in names if name not in self._blueprint.forms.stored}

    def _check_names(self, keys: IncompatibleKeys, given: Collection[str], strict: bool) -> None:
        if keys.unexpected_keys and (strict or not given):
            raise CheckpointError(f"the model has no tensor named {keys.unexpected_keys[0]}")
        if keys.missing_keys and strict:
            raise CheckpointError(f"{keys.missing_keys[0]} is missing (strict=False takes some of the weights alone)")
        for ingredients in self._ingredients.values():
            present = ingredients.intersection(given)
            absent = ingredients.intersection(keys.missing_keys)
            if present and absent:
                raise CheckpointError(f"{min(present)} is fused with {', '.join(sorted(absent))}: give them together")

    def _check_tensors(self, weights: Weights) -> None:
        stored = self._blueprint.forms.stored
        for name in sorted(weights.names):
            if weights.stored.get(name) != stored.get(name):
                raise CheckpointError(
                    f"{name} is held as {stored[name].format} and can only be replaced in that format: "
                    "load the model with dequantize=True for plain tensors"
                )
            weights.check(name)
        if wrongly_tied := weights.wrongly_tied():
            name, other = next(iter(wrongly_tied.items()))
            raise CheckpointError(f"{name} differs from {other}, to which it is tied (tie_word_embeddings)")

    def _replace(self, names: Collection[str], read: Read) -> None:
        """Makes anew each array that has one of these tensors in it."""
        arrays = [array for array, ingredients in self._ingredients.items() if not ingredients.isdisjoint(names)]
        reading = threading.Lock()

        def read_in_turn(name: str, part: PartName | None) -> Tensor:
            with reading:
                return read(name, part)

        def replace_array(array: str) -> None:
            del self._programs.arrays[array]  # first, so that the new one can take its memory
            recipe = self._blueprint.parts.weights[array]
            self._programs.arrays[array] = place_weight(recipe, self._programs.runtime, read_in_turn)

        with ThreadPoolExecutor(_AT_ONCE, "optimum-tpu update") as pool:
            list(pool.map(replace_array, arrays))

    def _refuse_several_hosts(self) -> None:
        if isinstance(self._programs, LeadingPrograms):
            raise UnsupportedError("on several hosts, weights and adapters can only be given when the model is loaded")
