"""The entry point. It sorts transformers' keywords into load options, config overrides, and those that are moot."""

import copy
import os
from dataclasses import fields
from typing import Any

from optimum_tpu.api.model import Model
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.loading import load
from optimum_tpu.options import LoadOptions

# They say where or how PyTorch should compute. The engine decides that, and the result is the same.
_MOOT = (
    "device_map tp_plan max_memory offload_folder offload_state_dict low_cpu_mem_usage use_safetensors "
    "weights_only attn_implementation _attn_implementation experts_implementation use_kernels"
).split()
_REFUSED = "output_attentions output_hidden_states gguf_file state_dict ignore_mismatched_sizes force_download".split()


def split_options(keywords: dict[str, Any]) -> tuple[LoadOptions, dict[str, Any]]:
    """Returns the load options, and the keywords that are left."""
    rest = {name: value for name, value in keywords.items() if name not in _MOOT}
    quantization = rest.pop("quantization_config", None)
    expands = getattr(quantization, "dequantize", False)  # which is what happens to such checkpoints anyway
    if any([quantization and not expands, rest.pop("load_in_8bit", False), rest.pop("load_in_4bit", False)]):
        raise UnsupportedError(
            'bitsandbytes and other `quantization_config` methods do not run on XLA: pass quantize="int8"'
        )
    for name in _REFUSED:
        if rest.pop(name, None):
            raise UnsupportedError(f"`{name}` is not supported")
    dtype = rest.pop("torch_dtype", None)
    if dtype := rest.pop("dtype", None) or dtype:
        rest["dtype"] = str(dtype).removeprefix("torch.")
    chosen = {option.name: rest.pop(option.name) for option in fields(LoadOptions) if option.name in rest}
    return LoadOptions(**{name: value for name, value in chosen.items() if value is not None}), rest


def _only_options(keywords: dict[str, Any]) -> LoadOptions:
    options, rest = split_options(keywords)
    if rest:
        raise InvalidInputError(f"`{next(iter(rest))}` is not a load option")
    return options


def load_model(source: str | Repository, keywords: dict[str, Any]) -> Model:
    """Does the work of `from_pretrained`, also for a repository whose commit is already chosen."""
    keywords = dict(keywords)
    config, generation_config = keywords.pop("config", None), keywords.pop("generation_config", None)
    options, overrides = (_only_options(keywords), {}) if config else split_options(keywords)
    model = Model(load.load_pretrained(source, options, config, **overrides))
    model.generation_config = copy.deepcopy(generation_config) or model.generation_config
    return model


class AutoModelForCausalLM:
    """Loads a causal language model onto the devices. Each method takes the fields of `LoadOptions` as keywords."""

    def __new__(cls, config: Any) -> Any:
        """`LlamaForCausalLM(config)` is `from_config`."""
        return cls.from_config(config)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **keywords: Any) -> Model:
        """From the Hub or a folder, which may hold a LoRA adapter. Other keywords override the model's config."""
        return load_model(os.fspath(pretrained_model_name_or_path), keywords)

    @classmethod
    def from_config(cls, config: Any, **keywords: Any) -> Model:
        """With random weights, which are made on the devices."""
        return Model(load.load_random(config, _only_options(keywords)))

    @classmethod
    def from_model(cls, module: Any, **keywords: Any) -> Model:
        """From a transformers model in memory, which is copied and left as it was."""
        return Model(load.load_module(module, _only_options(keywords)))
