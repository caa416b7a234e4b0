"""The model's methods for people who train: adapters by name, and new weights in place."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from optimum_tpu.api.calls import Calls, RowAdapters
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.lora.adapter import Adapter
from optimum_tpu.checkpoint.lora.wrapped import tensors_for, unwrapped, without_trainer_wrappers
from optimum_tpu.checkpoint.tensors import HeldTensors, Tensors
from optimum_tpu.engine.adapters import check_adapter
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.loading.updates import IncompatibleKeys
from optimum_tpu.options import BASE_ADAPTER, HUB_OPTIONS


class ChangingMixin:
    """Changes a model's weights and adapters, under the names that PyTorch and transformers give these methods."""

    _loaded: Loaded
    _calls: Calls
    _active_adapter: str | None = None
    _adapters_are_disabled = False

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Replaces the weights, once the calls under way have ended. The names are the module's or the checkpoint's."""
        if assign:
            raise UnsupportedError("`assign` is not supported: the tensors are copied to the devices")
        if not isinstance(state_dict, Mapping):
            raise InvalidInputError("`load_state_dict` takes tensors by name: `update_weights` takes a module")
        return self._load(HeldTensors(state_dict), strict)

    def update_weights(self, module: nn.Module) -> None:
        """Replaces the weights with those of a transformers or PEFT model, whose active adapters are merged in."""
        if not isinstance(module, nn.Module):
            raise InvalidInputError("`update_weights` takes a module: `load_state_dict` takes tensors by name")
        module = unwrapped(without_trainer_wrappers(module))
        self._load(tensors_for(self._loaded.blueprint.forms.module, module), strict=True)

    def _load(self, tensors: Tensors, strict: bool) -> IncompatibleKeys:
        with self._calls.changing():
            return self._loaded.updater.load_weights(tensors, strict)

    def load_adapter(self, peft_model_id: Any, adapter_name: str = "default", **hub_keywords: Any) -> None:
        """Loads a LoRA adapter from a Hub id, a folder or a PEFT model, in place of any of that name, and sets it."""
        if not (isinstance(adapter_name, str) and adapter_name and adapter_name != BASE_ADAPTER):
            raise InvalidInputError(f"`adapter_name` must be a text other than {BASE_ADAPTER}")
        if unknown := [name for name in hub_keywords if name not in HUB_OPTIONS]:
            raise UnsupportedError(f"`{unknown[0]}` is not supported by `load_adapter`")
        if isinstance(peft_model_id, str | os.PathLike):
            options = replace(self._loaded.blueprint.options, revision=None, subfolder=None)
            options = replace(options, **hub_keywords)
            adapter = Adapter.saved_in(Repository(os.fspath(peft_model_id), options))
        elif hasattr(module := without_trainer_wrappers(peft_model_id), "peft_config"):
            adapter = Adapter.active_in(module)
        else:
            raise InvalidInputError("`load_adapter` takes a Hub id, a folder or a PEFT model")
        with self._calls.changing():
            self._loaded.updater.load_adapter(adapter_name, adapter)
            self._active_adapter = adapter_name

    def delete_adapter(self, adapter_names: str | Sequence[str]) -> None:
        """Frees the room of these adapters. If one was set, calls go to the base model again."""
        names = _names(adapter_names)
        with self._calls.changing():
            self._loaded.updater.delete_adapters(names)
            if self._active_adapter in names:
                self._active_adapter = None

    def set_adapter(self, adapter_name: str | Sequence[str]) -> None:
        """Chooses the adapter for the calls that have no `adapter_names`. `"__base__"` is none."""
        names = _names(adapter_name)
        if len(names) != 1:
            raise UnsupportedError("a row runs with one adapter: join several with peft's `add_weighted_adapter`")
        (self._active_adapter,) = self._adapters_of(names, rows=1)

    def active_adapters(self) -> list[str]:
        return [self._active_adapter] if self._active_adapter else []

    def disable_adapters(self) -> None:
        self._adapters_are_disabled = True

    def enable_adapters(self) -> None:
        self._adapters_are_disabled = False

    @property
    def _default_adapter(self) -> str | None:
        return None if self._adapters_are_disabled else self._active_adapter

    def _adapters_of(self, adapter_names: Any, rows: int) -> RowAdapters:
        """Returns the adapters that a call asks for: by `adapter_names`, or else by `set_adapter`."""
        if adapter_names is None:
            return [self._default_adapter]
        is_list = isinstance(adapter_names, list | tuple) and all(isinstance(name, str) for name in adapter_names)
        if not is_list or len(adapter_names) != rows:
            raise InvalidInputError(
                f"`adapter_names` must be a list with a name for each row of the batch, which has {rows}"
            )
        for name in set(adapter_names) - {BASE_ADAPTER}:
            check_adapter(name, self._loaded.adapter_names)
        return [None if name == BASE_ADAPTER else name for name in adapter_names]

    def __getattr__(self, name: str) -> Any:
        """Stops `PeftModel.from_pretrained` at the first thing that it reads. It would find no layer to adapt."""
        if name == "_checkpoint_conversion_mapping":
            raise UnsupportedError(
                "peft cannot wrap this model, whose layers are compiled: load it with lora_adapters={name: id}, "
                "or give the adapter as the model's id to merge it"
            )
        return super().__getattr__(name)  # type: ignore[misc]


def _names(given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InvalidInputError(f'an adapter is given by its name, and the base model as "{BASE_ADAPTER}"')
    return list(names)
