"""Translates the arguments of transformers' assisted generation into the engine's speculation."""

from typing import Any

from optimum_tpu.engine.speculation.draft_model import DraftModel
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS, Speculation
from optimum_tpu.engine.speculation.lookup import Lookup
from optimum_tpu.loading.loaded import Loaded

# With one of these, transformers drafts in another way, or lets the assistant change the reply.
_OTHER_METHODS = ("speculation_type", "use_mtp", "assistant_ensemble_weight")


def speculation_of(config: Any, main: Loaded, assistant: Loaded | None) -> Speculation | None:
    """Returns what a generation config asks for, or None if it needs transformers' loop."""
    if any(getattr(config, name, None) for name in _OTHER_METHODS):
        return None
    # Unless the model was loaded to speculate, sampling stays in transformers' loop, where a seed gives their text.
    if config.do_sample and not main.limits.max_drafts:
        return None
    if config.prompt_lookup_num_tokens is not None:
        return Speculation(Lookup(), config.prompt_lookup_num_tokens) if config.prompt_lookup_num_tokens > 0 else None
    # An engine waits for its assistant's. If that is always the smaller, no two can wait for each other.
    if assistant and assistant.parameter_count < main.parameter_count:
        return Speculation(DraftModel(assistant.engine), config.num_assistant_tokens or MAX_DRAFTS)
    return None
