"""transformers' own module for a model, with the stand-ins plugged in and no memory behind its weights."""

import copy
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers.initialization import no_init_weights

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.capture.methods import replace_methods
from optimum_tpu.graph.capture.stand_ins import NAME


class _NoExpertMemory(torch.overrides.TorchFunctionMode):
    """Makes experts' weights without memory.

    accelerate drops a weight only after it is made, and one layer's experts can exceed the host's memory.
    """

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.randn):
            empty = function(*args, **{**kwargs, "device": "meta"})
            if empty.ndim == 3 and empty.numel() > 2**24:
                return empty
        return function(*args, **kwargs)


def from_config(config: Any, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """Builds the skeleton of a config. Buffers, such as RoPE's frequencies, have their values."""
    causal = transformers.AutoModelForCausalLM
    multimodal = transformers.AutoModelForImageTextToText
    if type(config) in causal._model_mapping or causal.__name__ in getattr(config, "auto_map", {}):
        factory = causal
    elif type(config) in multimodal._model_mapping and not config.is_encoder_decoder:
        factory = multimodal
    else:
        raise UnsupportedError(f"`{config.model_type}` is not a causal language model: run it with transformers")
    with init_empty_weights(include_buffers=False), no_init_weights(), _NoExpertMemory():
        module = factory.from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation="eager", trust_remote_code=trust_remote_code
        )
    module.tie_weights()
    return _plugged(module, dtype)


def from_module(source: Any, dtype: torch.dtype) -> Any:
    """Makes a skeleton from a copy of a module, so that edits to it are kept and the module itself is left alone."""

    def empty(x: torch.Tensor) -> nn.Parameter:
        own_dtype = dtype if x.is_floating_point() else x.dtype
        return nn.Parameter(torch.empty(x.shape, dtype=own_dtype, device="meta"), requires_grad=False)

    memo: dict[int, Any] = {id(x): empty(x) for x in source.parameters()}
    memo |= {id(x): x.detach().to("cpu", copy=True) for x in source.buffers()}
    return _plugged(copy.deepcopy(source, memo), dtype)


def _plugged(module: Any, dtype: torch.dtype) -> Any:
    """Plugs the stand-ins in, and widens the tensors that transformers keeps in float32."""
    for layer in module.modules():
        if isinstance(config := getattr(layer, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = config._experts_implementation = NAME
        replace_methods(layer)
    precise = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        precise += getattr(module, "_keep_in_fp32_modules", None) or ()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_floating_point() and any(part in name for part in precise):
            tensor.data = tensor.data.float()
    return module.eval().requires_grad_(False)


def initialize_vectors(module: Any) -> None:
    """Gives norms and biases the values that transformers would start from. Matrices stay empty."""
    for layer in module.modules():
        for name, x in list(layer.named_parameters(recurse=False)):
            if x.ndim < 2:
                setattr(layer, name, nn.Parameter(torch.zeros(x.shape, dtype=x.dtype), requires_grad=False))
    module.initialize_weights()
