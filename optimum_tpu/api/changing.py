"""The model's methods for people who train: adapters by name, and new weights in place."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor, nn

from optimum_tpu.api.calls import Adapters, Calls
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.lora.adapter import Adapter
from optimum_tpu.checkpoint.lora.wrapped import MergedTensors, unwrapped
from optimum_tpu.checkpoint.tensors import HeldTensors, Tensors
from optimum_tpu.engine.adapters import check_adapter
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.loading.load import Loaded
from optimum_tpu.loading.updates import IncompatibleKeys
from optimum_tpu.options import BASE_ADAPTER

_HUB_KEYWORDS = ("revision", "subfolder", "cache_dir", "local_files_only", "token")


class ChangingMixin:
    """The names are those of PyTorch's modules and of transformers' methods for adapters."""

    _loaded: Loaded
    _calls: Calls
    _active_adapter: str | None = None
    _adapters_are_disabled = False

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> IncompatibleKeys:
        """Replaces the weights, once the calls under way have ended. The names are the module's or the checkpoint's."""
        if not isinstance(state_dict, Mapping):
            raise InvalidInputError("`load_state_dict` takes tensors by name: `update_weights` takes a module")
        return self._load(HeldTensors(state_dict), strict)

    def update_weights(self, module: nn.Module) -> None:
        """Replaces the weights with those of a transformers or PEFT model, whose active adapters are merged in."""
        if not isinstance(module, nn.Module):
            raise InvalidInputError("`update_weights` takes a module: `load_state_dict` takes tensors by name")
        module = unwrapped(_without_parallel_wrappers(module))
        tensors = module.state_dict()
        # `from_model` keeps peft's layers as they are, and then their own tensors are wanted.
        is_like_ours = tensors.keys() == self._loaded.blueprint.forms.module.state_dict().keys()
        self._load(HeldTensors(tensors) if is_like_ours else MergedTensors(module), strict=True)

    def _load(self, tensors: Tensors, strict: bool) -> IncompatibleKeys:
        with self._calls.changing():
            return self._loaded.updater.load_weights(tensors, strict)

    def get_input_embeddings(self) -> nn.Embedding:
        """Returns a copy of the embedding layer, which is read from the devices at each call."""
        with self._calls.generating(self._adapters_of(None, rows=1)):
            return self._loaded.input_embedding()

    def load_adapter(self, peft_model_id: Any, adapter_name: str = "default", **hub_keywords: Any) -> None:
        """Loads a LoRA adapter from a Hub id, a folder or a PEFT model, in place of any of that name, and sets it."""
        if not (isinstance(adapter_name, str) and adapter_name and adapter_name != BASE_ADAPTER):
            raise InvalidInputError(f"`adapter_name` must be a text other than {BASE_ADAPTER}")
        if unknown := [name for name in hub_keywords if name not in _HUB_KEYWORDS]:
            raise UnsupportedError(f"`{unknown[0]}` is not supported by `load_adapter`")
        if isinstance(peft_model_id, str | os.PathLike):
            options = replace(self._loaded.blueprint.options, revision=None, subfolder=None)
            options = replace(options, **hub_keywords)
            adapter = Adapter.saved_in(Repository(os.fspath(peft_model_id), options))
        elif hasattr(peft_model_id, "get_base_model"):
            adapter = Adapter.active_in(peft_model_id)
        else:
            raise InvalidInputError("`load_adapter` takes a Hub id, a folder or a PEFT model")
        with self._calls.changing():
            self._loaded.updater.load_adapter(adapter_name, adapter)
            self._active_adapter = adapter_name

    def delete_adapter(self, adapter_names: str | Sequence[str]) -> None:
        """Frees the room of these adapters. If one was set, calls go to the base model again."""
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        with self._calls.changing():
            self._loaded.updater.delete_adapters(names)
            if self._active_adapter in names:
                self._active_adapter = None

    def set_adapter(self, adapter_name: str | Sequence[str]) -> None:
        """Chooses the adapter for the calls that have no `adapter_names`. `"__base__"` is none."""
        names = [adapter_name] if isinstance(adapter_name, str) else list(adapter_name)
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

    def _adapters_of(self, adapter_names: Any, rows: int) -> Adapters:
        """Returns the adapters that a call asks for: by `adapter_names`, or else by `set_adapter`."""
        if adapter_names is None:
            return [self._default_adapter]
        is_list = isinstance(adapter_names, list | tuple) and all(isinstance(name, str) for name in adapter_names)
        if not is_list or len(adapter_names) != rows:
            raise InvalidInputError(f"`adapter_names` must be a list with a name for each of the {rows} rows")
        for name in set(adapter_names) - {BASE_ADAPTER}:
            check_adapter(name, self._loaded.adapter_names)
        return [None if name == BASE_ADAPTER else name for name in adapter_names]

    @property
    def _checkpoint_conversion_mapping(self) -> NoReturn:
        """Stops `PeftModel.from_pretrained`, which reads this first. It would only find no layer to adapt."""
        raise UnsupportedError(
            "peft cannot wrap this model, whose layers are compiled: load it with lora_adapters={name: id}, "
            "or give the adapter as the model's id to merge it"
        )


def _without_parallel_wrappers(module: Any) -> Any:
    """Returns what `DistributedDataParallel` or `torch.compile` has wrapped."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = module._orig_mod if hasattr(module, "_orig_mod") else module.module
    return module
