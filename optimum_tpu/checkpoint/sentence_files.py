"""Reads how a checkpoint makes one embedding of a text, from the files that sentence-transformers saves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optimum_tpu.checkpoint.failures import explained
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import UnsupportedError

_MODULES = "modules.json"
# Each way to pool, and the switch for it in files from before `pooling_mode`.
_POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# These change the tokens or the model in ways that are not followed here.
_REFUSED_SETTINGS = ("query_expansion", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")


@dataclass(frozen=True)
class EmbeddingRecipe:
    """How a text becomes one embedding. The defaults are for a checkpoint without sentence-transformers' files."""

    pooling: str = "lasttoken"
    pools_prompt: bool = True
    normalizes: bool = True
    width: int | None = None  # to which an embedding is cut, last of all
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    max_tokens: int | None = None
    lowers_case: bool = False
    is_chat: bool = False  # the prompt is the system's message, and the text the user's
    add_generation_prompt: bool = False
    is_stated: bool = False  # by the checkpoint


def read_recipe(source: Repository | None) -> EmbeddingRecipe:
    """Returns the recipe of a checkpoint. An adapter that has none uses its base model's."""
    if source is None:
        return EmbeddingRecipe()
    repository = source if source.find(_MODULES) else source.base
    if (modules := repository.json(_MODULES)) is None:
        return EmbeddingRecipe()
    with explained(repository.model_id, "sentence-transformers files"):
        return _recipe(repository, modules)


def _recipe(repository: Repository, modules: list[dict[str, Any]]) -> EmbeddingRecipe:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0]["path"]:
        raise _refusal(repository, f"its modules are {', '.join(kinds)}, and not a Transformer, Pooling and Normalize")
    pooling = repository.json(f"{modules[1]['path']}/config.json")
    encoder = repository.json("sentence_bert_config.json") or {}
    general = repository.json("config_sentence_transformers.json") or {}

    processing = dict(encoder.get("processing_kwargs") or {})
    template = dict(processing.pop("chat_template", None) or {})
    add_generation_prompt = bool(template.pop("add_generation_prompt", False))
    if refused := [*(name for name in _REFUSED_SETTINGS if encoder.get(name)), *processing, *template]:
        raise _refusal(repository, f"sentence_bert_config.json sets `{refused[0]}`")
    return EmbeddingRecipe(
        pooling=_pooling(repository, pooling),
        pools_prompt=pooling.get("include_prompt", True),
        normalizes="Normalize" in kinds,
        width=general.get("truncate_dim"),
        prompts=general.get("prompts") or {},
        default_prompt_name=general.get("default_prompt_name"),
        max_tokens=encoder.get("max_seq_length"),
        lowers_case=bool(encoder.get("do_lower_case")),
        is_chat="message" in (encoder.get("modality_config") or ()),
        add_generation_prompt=add_generation_prompt,
        is_stated=True,
    )


def _pooling(repository: Repository, settings: dict[str, Any]) -> str:
    modes = settings.get("pooling_mode") or [mode for mode, switch in _POOLINGS.items() if settings.get(switch)]
    if isinstance(modes, str):
        modes = [modes]
    first, *others = modes or ["mean"]
    if others or first not in _POOLINGS:
        raise _refusal(repository, f"it pools by {' and '.join([first, *others])}")
    return first


def _refusal(repository: Repository, cause: str) -> UnsupportedError:
    return UnsupportedError(f"{repository.model_id} cannot embed here, since {cause}: use sentence-transformers")
