"""What `from optimum_tpu import name` gives: a stand-in if there is one, and otherwise transformers' own.

Each stand-in is imported when it is asked for, since it takes seconds that a tokenizer or an error does not need.
"""

import logging
from functools import cache
from typing import Any

import transformers

from optimum_tpu import errors

logger = logging.getLogger(__name__)


@cache
def resolve(name: str) -> Any:
    """Returns the object that has this public name, and the same one each time."""
    if name.endswith("Error") and hasattr(errors, name):
        return getattr(errors, name)
    if name == "pipeline":
        from optimum_tpu.api.pipelines import pipeline

        return pipeline
    if not hasattr(transformers, name):
        raise AttributeError(f"neither optimum_tpu nor transformers has {name!r}")
    theirs = getattr(transformers, name)
    is_model_class = isinstance(theirs, type) and (name.startswith("AutoModel") or hasattr(theirs, "forward"))
    return _model_class(name) if is_model_class else theirs


def _model_class(name: str) -> type:
    """Returns our loader under the name of a causal language model, and transformers' class for any other model."""
    from transformers.models.auto import modeling_auto

    from optimum_tpu.api.auto import AutoModelForCausalLM

    if name == "AutoModelForCausalLM":
        return AutoModelForCausalLM
    causal_models = {
        "AutoModelForImageTextToText",
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    if name in causal_models:
        return type(name, (AutoModelForCausalLM,), {})
    if not name.endswith("PreTrainedModel"):
        logger.warning(f"{name} is transformers' own class and is not accelerated: only causal language models are.")
    return getattr(transformers, name)
