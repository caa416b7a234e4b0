"""transformers' pipelines for text generation and features, around an accelerated model."""

import os
from dataclasses import fields, replace
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from optimum_tpu.api.auto import AutoModelForCausalLM, load_model, split_options
from optimum_tpu.api.features import FeatureExtractionPipeline
from optimum_tpu.api.model import Model
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.tokenizer_files import load_tokenizer

# The pipeline's tensors stay on the CPU, and transformers has only fast tokenizers.
_IGNORED_KEYWORDS = ("device", "device_map", "use_fast")
_LOAD_KEYWORDS = ("config", "torch_dtype", "quantization_config", *(option.name for option in fields(LoadOptions)))


class TextGenerationPipeline(transformers.TextGenerationPipeline):
    def check_model_type(self, supported_models: Any = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) -> None:
        """Accepts the model. Its class is in no list of transformers', and loading has checked it already."""


_PIPELINES = {"text-generation": TextGenerationPipeline, "feature-extraction": FeatureExtractionPipeline}


def pipeline(task: str | None = None, model: Any = None, *, tokenizer: Any = None, **keywords: Any) -> Any:
    """Returns a pipeline, by default for text generation.

    `model` is a Hub id, a folder, a model of this package or one of transformers'. Load options are keywords too.
    """
    task = task or "text-generation"
    if task not in _PIPELINES:
        raise UnsupportedError(
            f"only {' and '.join(_PIPELINES)} are accelerated: import transformers' own for {task!r}"
        )
    if model is None:
        raise InvalidInputError("`pipeline` needs a `model`")
    for name in _IGNORED_KEYWORDS:
        keywords.pop(name, None)
    load_keywords = dict(keywords.pop("model_kwargs", None) or {})
    for name in _LOAD_KEYWORDS:
        if name in keywords:
            load_keywords[name] = keywords.pop(name)
    options, _ = split_options(load_keywords)
    source = _source(model, options)

    if isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = load_tokenizer(os.fspath(tokenizer), replace(options, revision=None, subfolder=None))
    elif tokenizer is None:
        if not source.model_id:
            raise InvalidInputError("`pipeline` needs a `tokenizer`, since the model came from no checkpoint")
        tokenizer = load_tokenizer(source, options)

    if isinstance(model, (str, os.PathLike)):
        model = load_model(source, load_keywords)
    elif not isinstance(model, Model):
        model = AutoModelForCausalLM.from_model(model, **load_keywords)
    return _PIPELINES[task](model=model, tokenizer=tokenizer, task=task, device="cpu", **keywords)


def _source(model: Any, options: LoadOptions) -> Repository:
    """Returns the checkpoint that `model` names, or that it was loaded from."""
    if isinstance(model, (str, os.PathLike)):
        return Repository(os.fspath(model), options)
    if isinstance(model, Model):
        options = replace(options, revision=options.revision or model.checkpoint_commit)
    return Repository(model.config.name_or_path, options)
