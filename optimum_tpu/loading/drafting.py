"""What a draft model must have in common with the model that it drafts for, and the room that it gets."""

from dataclasses import replace
from typing import Any

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import LoadOptions

# Drafts pay in small batches, and the memory is better spent on the main model's cache.
_CACHE_TOKENS = 16384
_BATCH_SIZE = 32


def options_of_draft(options: LoadOptions) -> LoadOptions:
    """Returns the options for the draft model: on the same devices, and with none that describe the other's files."""
    return replace(
        options,
        revision=None,
        subfolder=None,
        quantize=None,
        cache_dtype=None,
        max_total_tokens=None,
        max_batch_size=min(options.max_batch_size or _BATCH_SIZE, _BATCH_SIZE),
        cache_tokens=min(options.cache_tokens or _CACHE_TOKENS, _CACHE_TOKENS),
        lora_adapters=None,
        max_loras=None,
        max_lora_rank=None,
        speculate=None,
        draft_model=None,
    )


def check_vocabularies(draft: Repository, draft_config: Any, main: Repository | None, main_config: Any) -> None:
    """Compares the ordinary tokens or, without both tokenizers, the configs' sizes.

    Within a family the special tokens can have other names, and the embeddings other padding.
    """
    draft_tokens = _ordinary_tokens(draft)
    main_tokens = _ordinary_tokens(main) if main else None
    if draft_tokens and main_tokens:
        are_equal = draft_tokens == main_tokens
    else:
        are_equal = draft_config.get_text_config().vocab_size == main_config.get_text_config().vocab_size
    if not are_equal:
        raise InvalidInputError(
            f"the draft model {draft.model_id} has another vocabulary: choose a smaller model of the same family, "
            "or draft from the text alone with speculate (--speculate)"
        )


def _ordinary_tokens(repository: Repository) -> Any:
    return (repository.json("tokenizer.json") or {}).get("model", {}).get("vocab")
