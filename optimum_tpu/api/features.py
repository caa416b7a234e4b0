"""transformers' feature-extraction pipeline, which can also pool as sentence-transformers does."""

from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from optimum_tpu.api import forward
from optimum_tpu.api.cache import CacheHandle
from optimum_tpu.api.prompts import Prompts
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.text.embedding import Embedder, EmbeddingOptions
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer

_POOLING_KEYWORDS = ("pool", "prompt_name", "dimensions")


class FeatureExtractionPipeline(transformers.FeatureExtractionPipeline):
    """Gives each token's last hidden state, as transformers' does. With `pool=True` it gives one for each text."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._pooling = {name: keywords.pop(name) for name in _POOLING_KEYWORDS if name in keywords}
        _refuse_adapter_names(keywords)
        super().__init__(*arguments, **keywords)

    def __call__(self, inputs: Any, **keywords: Any) -> Any:
        _refuse_adapter_names(keywords)
        pooling = self._pooling | {name: keywords.pop(name) for name in _POOLING_KEYWORDS if name in keywords}
        if pooling.pop("pool", False):
            return self._embed(inputs, **pooling, **keywords)
        if pooling:
            raise InvalidInputError(f"`{next(iter(pooling))}` needs pool=True")
        return super().__call__(inputs, **keywords)

    def _forward(self, model_inputs: Any) -> tuple[Tensor]:
        model = self.model
        ids = model_inputs["input_ids"]
        prompts = Prompts.of(ids, None, model_inputs.get("attention_mask"), CacheHandle(), [model._default_adapter])
        _, hidden = forward.run(model._loaded.engine, prompts, 0, hidden_columns=ids.shape[1], every_layer=False)
        return (hidden[-1].to(model.dtype),)

    @cached_property
    def _text_model(self) -> TextModel:
        return TextModel(self.model._loaded, Tokenizer(self.tokenizer))

    def _embed(
        self,
        inputs: Any,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncation: bool | None = None,
        return_tensors: bool | None = None,
        batch_size: int | None = None,  # the engine batches by itself
        **others: Any,
    ) -> Any:
        if unused := [*others, *(self._preprocess_params.keys() - {"truncation"})]:
            raise UnsupportedError(f"`{unused[0]}` is not supported with pool=True, where the checkpoint decides")
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        if not (texts and all(isinstance(text, str) for text in texts)):
            raise InvalidInputError("the pipeline takes a text, or a list of texts")
        truncates = self._preprocess_params.get("truncation") if truncation is None else truncation
        model = self._text_model
        embedder = Embedder(model, model.embedding_recipe, EmbeddingOptions(prompt_name, dimensions, bool(truncates)))
        requests = [embedder.request(embedder.encode(text), self.model._default_adapter) for text in texts]
        pooled = {update.index: update.hidden_states for update in model.engine.stream(requests)}
        vectors = torch.stack([torch.from_numpy(embedder.embedding(x, pooled[i])) for i, x in enumerate(requests)])
        result = vectors[0] if isinstance(inputs, str) else vectors
        as_tensor = self._postprocess_params.get("return_tensors") if return_tensors is None else return_tensors
        return result if as_tensor else result.tolist()


def _refuse_adapter_names(keywords: dict[str, Any]) -> None:
    if "adapter_names" in keywords:
        raise UnsupportedError("`adapter_names` is not supported by this pipeline: call its model's `set_adapter`")
