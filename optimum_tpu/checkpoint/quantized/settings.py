"""Finds how a checkpoint says that it is quantized: in its config, or in an older tool's own file."""

import copy
from typing import Any

from optimum_tpu.checkpoint.hub import Repository

# Each tool's file, its method, and a setting that tells it from another tool's file of that name.
_OWN_FILES = (
    ("hf_quant_config.json", "modelopt", "quantization"),
    ("quantize_config.json", "gptq", "bits"),
    ("quant_config.json", "awq", "w_bit"),
)


def quantization_settings(config: Any) -> dict[str, Any]:
    """Returns the config's `quantization_config`, which is empty for a plain checkpoint."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        settings = getattr(config.get_text_config(), "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if "quant_algo" in settings or "quantization" in settings:  # ModelOpt's early configs name no method
        return {"quant_method": "modelopt", **settings}
    return settings


def with_own_file(config: Any, repository: Repository) -> Any:
    """Returns the config, with the settings from a tool's own file if it has none itself.

    Without the Hub only a cached file counts, so that a plain model starts whether or not these were ever asked for.
    """
    if quantization_settings(config):
        return config
    for name, method, telltale in _OWN_FILES:
        settings = repository.json(name) if repository.is_online or repository.on_disk(name) else None
        if isinstance(settings, dict) and telltale in settings:
            config = copy.deepcopy(config)
            config.quantization_config = {"quant_method": method, **settings}
            break
    return config


def method_of(settings: dict[str, Any]) -> str | None:
    """Returns the method by which the weights are quantized, or None if they are plain."""
    if not settings:
        return None
    method = settings.get("quant_method", "bitsandbytes")
    method = str(getattr(method, "value", method))
    return None if method in ("compressed-tensors", "modelopt") and _quantizes_only_the_cache(settings) else method


def _quantizes_only_the_cache(settings: dict[str, Any]) -> bool:
    """Tells whether a config of compressed-tensors or ModelOpt has a scheme for the cache, and plain weights."""
    if isinstance(settings.get("quantization"), dict):
        settings = settings["quantization"]
    if not settings.get("kv_cache_scheme") and not settings.get("kv_cache_quant_algo"):
        return False
    groups = (settings.get("config_groups") or {}).values()  # one without weights may round attention's queries
    rounds_weights = any(not isinstance(group, dict) or group.get("weights") for group in groups)
    return not rounds_weights and not any(map(settings.get, ("quant_algo", "sparsity_config", "transform_config")))
