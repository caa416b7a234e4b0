"""What a checkpoint tells before its weights are read: its base model, its configs and its module."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig
from transformers.dynamic_module_utils import get_cached_module_file

from optimum_tpu.checkpoint.failures import explained
from optimum_tpu.checkpoint.hub import CONFIG, Repository
from optimum_tpu.checkpoint.lora.adapter import Adapter
from optimum_tpu.checkpoint.lora.merging import Merge, with_vocabulary_of
from optimum_tpu.checkpoint.quantized.methods import check_method, scheme_of
from optimum_tpu.checkpoint.quantized.settings import quantization_settings, with_own_file
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.options import LoadOptions


def find_base(model_id: str | Repository, options: LoadOptions) -> tuple[Repository, Adapter | None]:
    """Finds where the config and the weights are: in `model_id`, or in the base model that its adapter names."""
    repository = Repository.of(model_id, options)
    if repository.adapter_settings is None:
        return repository, None
    adapter = Adapter.saved_in(repository)
    return repository.base, adapter


def read_config(repository: Repository, **overrides: Any) -> Any:
    repository.find(CONFIG)  # transformers would not say why a download failed
    with explained(repository.model_id, "config"):
        config, unused = AutoConfig.from_pretrained(
            repository.model_id,
            trust_remote_code=repository.options.trust_remote_code,
            return_unused_kwargs=True,
            **repository.hub_keywords,
            **overrides,
        )
    if unknown := [name for name in overrides if name in unused]:
        raise InvalidInputError(f"`{unknown[0]}` is neither a load option nor a setting of {type(config).__name__}")
    return config


def with_quantization(config: Any, repository: Repository, options: LoadOptions) -> Any:
    """Returns a config that says how the checkpoint is quantized. Raises unless that can be read as `options` ask."""
    config = with_own_file(config, repository)
    scheme_of(config)
    check_method(config, options.quantize)
    return config


def expanded_names(module: Any, options: LoadOptions, merge: Merge | None = None) -> Collection[str]:
    """Returns the weights that are to be held plain, however the checkpoint has them."""
    if options.dequantize or quantization_settings(module.config).get("dequantize"):
        return module.state_dict().keys()
    return merge.changed_names if merge else ()


def read_generation_config(repository: Repository, config: Any) -> GenerationConfig:
    with explained(repository.model_id, "generation config"):
        settings = repository.json("generation_config.json")
        return GenerationConfig.from_dict(settings) if settings else GenerationConfig.from_model_config(config)


def _with_pinned_code(repository: Repository, config: Any) -> Any:
    """Returns a config that finds its model's own code in the commit's folder. By name it would get the latest."""
    reference = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    if not reference or not repository.options.trust_remote_code or repository.is_local:
        return config
    if "--" in reference or config.name_or_path != repository.model_id:  # the code is in another repository
        return config
    keywords = {name: value for name, value in repository.hub_keywords.items() if name != "subfolder"}
    get_cached_module_file(repository.model_id, f"{reference.partition('.')[0]}.py", **keywords)
    config = copy.deepcopy(config)
    config.name_or_path = str(repository.folder)
    return config


@dataclass(frozen=True)
class Skeletons:
    """A checkpoint's module as its files have it, and as it runs. The two differ if an adapter is merged."""

    saved: Any
    running: Any
    config: Any  # of the one that runs
    merge: Merge | None

    @classmethod
    def of(cls, repository: Repository, adapter: Adapter | None, config: Any, dtype: torch.dtype) -> "Skeletons":
        def build(config: Any) -> Any:
            with explained(repository.model_id, "architecture"):
                config = _with_pinned_code(repository, config)
                return skeleton.from_config(config, dtype, repository.options.trust_remote_code)

        saved = build(config)
        if adapter is None:
            return cls(saved, saved, config, None)
        config = with_vocabulary_of(adapter, saved, config)
        running = build(config)
        return cls(saved, running, config, Merge(adapter, running))
