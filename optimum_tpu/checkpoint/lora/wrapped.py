"""Reads a module that peft has adapted as the plain module that merging would make of it. It is left as it is."""

import copy
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from optimum_tpu.checkpoint.tensors import HeldTensors
from optimum_tpu.errors import InvalidInputError, UnsupportedError, first_line


def without_trainer_wrappers(module: Any) -> Any:
    """Returns what `DistributedDataParallel` or `torch.compile` has wrapped."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return without_trainer_wrappers(module.module)
    return without_trainer_wrappers(module._orig_mod) if hasattr(module, "_orig_mod") else module


def unwrapped(module: Any) -> Any:
    """Returns the module inside a PEFT model, and refuses the kinds whose wrapper adds tokens."""
    if not hasattr(module, "get_base_model"):
        return module
    settings = module.active_peft_config
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise UnsupportedError(
            f"a PEFT model of type {settings.peft_type.value} changes the prompt, which is not applied"
        )
    return module.get_base_model()


def tensors_for(skeleton: Any, module: Any) -> HeldTensors:
    """Returns the module's tensors as the skeleton wants them. One from `from_model` may still have peft's layers."""
    ours = _peft_state(skeleton)
    if not ours:
        return _MergedTensors(module)
    if _peft_state(module) != ours:
        raise InvalidInputError(
            "this model was compiled with the layers of a PEFT model, and takes only one with the same adapters, "
            "active, merged and scaled alike: to give it others, load it from the base model"
        )
    return HeldTensors(module.state_dict())


def _peft_state(module: Any) -> dict[str, list[Any]]:
    """Returns what decides, besides their tensors, what peft's layers compute."""
    settings = ("active_adapters", "merged_adapters", "disable_adapters", "scaling")
    return {name: [getattr(layer, x, None) for x in settings] for name, layer in _outermost_wrappers(module, "")}


class _MergedTensors(HeldTensors):
    """Has peft merge a copy of one layer at a time, in float32, when one of the layer's tensors is read."""

    def __init__(self, module: Any) -> None:
        tensors = module.state_dict()
        self._wrappers = dict(_outermost_wrappers(module, ""))
        self._origins: dict[str, tuple[str, str]] = {}  # each plain name's layer, and its name in that layer
        for layer, wrapper in self._wrappers.items():
            for name in wrapper.state_dict():
                del tensors[f"{layer}.{name}"]
            for name, tensor in _innermost(wrapper).state_dict().items():
                tensors[f"{layer}.{name}"] = tensor
                self._origins[f"{layer}.{name}"] = (layer, name)
        super().__init__(tensors)
        self._merged = lru_cache(maxsize=1)(_merged_tensors)
        self._try_each_kind()

    def _try_each_kind(self) -> None:
        """Lets peft refuse now what it cannot merge, and not when half of the weights are replaced."""
        kinds = {(type(x), *x.state_dict()): layer for layer, x in self._wrappers.items()}
        for layer in kinds.values():
            try:
                self._merged(self._wrappers[layer])
            except Exception as error:
                raise InvalidInputError(f"peft cannot merge {layer}: {first_line(error)}") from error

    def read(self, name: str) -> Tensor:
        if name not in self._origins:
            return super().read(name)
        layer, own_name = self._origins[name]
        return self._merged(self._wrappers[layer])[own_name].cpu()


def _is_wrapper(layer: Any) -> bool:
    return hasattr(type(layer), "enable_adapters") and type(layer).__module__.startswith("peft.")


def _outermost_wrappers(module: Any, prefix: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for name, child in module.named_children():
        found += [(prefix + name, child)] if _is_wrapper(child) else _outermost_wrappers(child, f"{prefix}{name}.")
    return found


def _innermost(wrapper: Any) -> Any:
    layer = wrapper
    while _is_wrapper(layer):
        layer = layer.get_base_layer() if hasattr(type(layer), "get_base_layer") else layer.original_module
    return layer


def _merged_tensors(wrapper: Any) -> dict[str, Tensor]:
    if wrapper.disable_adapters:
        return _innermost(wrapper).state_dict()
    layer = copy.deepcopy(wrapper).float()
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None).state_dict()
    layer.merge()
    return layer.get_base_layer().state_dict()
