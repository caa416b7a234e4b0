"""The loader. It sorts transformers' keywords into load options, config overrides, and those without effect."""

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
_IGNORED_KEYWORDS = (
    "device_map",
    "tp_plan",
    "max_memory",
    "offload_folder",
    "offload_state_dict",
    "low_cpu_mem_usage",
    "use_safetensors",
    "weights_only",
    "attn_implementation",
    "_attn_implementation",
    "experts_implementation",
    "use_kernels",
)
_REFUSED_KEYWORDS = (
    "output_attentions",
    "gguf_file",
    "state_dict",
    "ignore_mismatched_sizes",
    "force_download",
)


def split_options(keywords: dict[str, Any]) -> tuple[LoadOptions, dict[str, Any]]:
    """Returns the load options, and the keywords that are left."""
    rest = {name: value for name, value in keywords.items() if name not in _IGNORED_KEYWORDS}
    _remove_quantization(rest)
    for name in _REFUSED_KEYWORDS:
        if rest.pop(name, None):
            raise UnsupportedError(f"`{name}` is not supported")
    torch_dtype = rest.pop("torch_dtype", None)
    if dtype := rest.pop("dtype", None) or torch_dtype:
        rest["dtype"] = str(dtype).removeprefix("torch.")
    options = {}
    for option in fields(LoadOptions):
        if (value := rest.pop(option.name, None)) is not None:
            options[option.name] = value
    return LoadOptions(**options), rest


def _remove_quantization(keywords: dict[str, Any]) -> None:
    """Takes transformers' keywords for quantization out. They may ask to expand a checkpoint, and for nothing else."""
    config = keywords.pop("quantization_config", None)
    load_in_8bit = keywords.pop("load_in_8bit", False)
    load_in_4bit = keywords.pop("load_in_4bit", False)
    dequantizes = config.get("dequantize") if isinstance(config, dict) else getattr(config, "dequantize", False)
    if (config and not dequantizes) or load_in_8bit or load_in_4bit:
        raise UnsupportedError(
            'bitsandbytes and other `quantization_config` methods do not run on XLA: pass quantize="int8", "fp8" or '
            '"int4". A checkpoint that is quantized already needs no keyword'
        )
    if dequantizes:
        keywords["dequantize"] = True


def _only_options(keywords: dict[str, Any]) -> LoadOptions:
    """Returns the load options, and raises for a keyword that is left."""
    options, rest = split_options(keywords)
    if rest:
        raise InvalidInputError(f"`{next(iter(rest))}` is not a load option")
    return options


def load_model(source: str | Repository, keywords: dict[str, Any]) -> Model:
    """Does the work of `from_pretrained`, also for a repository whose commit is already chosen."""
    keywords = dict(keywords)
    config = keywords.pop("config", None)
    generation_config = keywords.pop("generation_config", None)
    if config:
        loaded = load.load_pretrained(source, _only_options(keywords), config)
    else:
        options, config_overrides = split_options(keywords)
        loaded = load.load_pretrained(source, options, **config_overrides)
    model = Model(loaded)
    if generation_config:
        model.generation_config = copy.deepcopy(generation_config)
    return model


class AutoModelForCausalLM:
    """Loads a causal language model onto the devices. Each method takes the fields of `LoadOptions` as keywords."""

    def __new__(cls, config: Any) -> Any:
        """Makes `LlamaForCausalLM(config)` mean `from_config`."""
        return cls.from_config(config)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **keywords: Any) -> Model:
        """Loads a model or a LoRA adapter from the Hub or a folder. Other keywords override the model's config."""
        return load_model(os.fspath(pretrained_model_name_or_path), keywords)

    @classmethod
    def from_config(cls, config: Any, **keywords: Any) -> Model:
        """Returns a model with random weights, which are made on the devices."""
        return Model(load.load_random(config, _only_options(keywords)))

    @classmethod
    def from_model(cls, module: Any, **keywords: Any) -> Model:
        """Copies a transformers model from memory, and leaves it as it was."""
        return Model(load.load_module(module, _only_options(keywords)))
