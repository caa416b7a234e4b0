"""transformers' feature-extraction pipeline, which can also pool as sentence-transformers does."""

from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.text.embedding import Embedder, EmbeddingOptions
from optimum_tpu.text.model import TextModel

_POOLING_KEYWORDS = ("pool", "prompt_name", "dimensions")


class FeatureExtractionPipeline(transformers.FeatureExtractionPipeline):
    """Gives each token's last hidden state, as transformers' does. With `pool=True` it gives one for each text."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._pooling = _pop_pooling(keywords)
        _refuse_adapter_names(keywords)
        super().__init__(*arguments, **keywords)

    def __call__(self, inputs: Any, **keywords: Any) -> Any:
        _refuse_adapter_names(keywords)
        pooling = self._pooling | _pop_pooling(keywords)
        if pooling.pop("pool", False):
            return self._embed(inputs, **pooling, **keywords)
        if pooling:
            raise InvalidInputError(f"`{next(iter(pooling))}` needs pool=True")
        return super().__call__(inputs, **keywords)

    def _forward(self, model_inputs: Any) -> tuple[Tensor]:
        return (self.model.last_hidden_state(model_inputs["input_ids"], model_inputs.get("attention_mask")),)

    @cached_property
    def _text_model(self) -> TextModel:
        return self.model.with_tokenizer(self.tokenizer)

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
        """Does a call with `pool=True`. A keyword that is None has the value that the pipeline was made with."""
        if unused := [*others, *(self._preprocess_params.keys() - {"truncation"})]:
            raise UnsupportedError(f"`{unused[0]}` is not supported with pool=True, where the checkpoint decides")
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        if not (texts and all(isinstance(text, str) for text in texts)):
            raise InvalidInputError("the pipeline takes a text, or a list of texts")
        truncates = self._preprocess_params.get("truncation") if truncation is None else truncation
        vectors = self._embeddings(texts, EmbeddingOptions(prompt_name, dimensions, bool(truncates)))
        result = vectors[0] if isinstance(inputs, str) else vectors
        as_tensor = self._postprocess_params.get("return_tensors") if return_tensors is None else return_tensors
        return result if as_tensor else result.tolist()

    def _embeddings(self, texts: list[str], options: EmbeddingOptions) -> Tensor:
        """Returns float32 `[texts, dimensions]`."""
        model = self._text_model
        embedder = Embedder(model, model.embedding_recipe, options)
        requests = [embedder.request(embedder.encode(text), self.model._default_adapter) for text in texts]
        pooled = {update.index: update.hidden_states for update in model.engine.stream(requests)}
        vectors = [embedder.embedding(request, pooled[index]) for index, request in enumerate(requests)]
        return torch.stack([torch.from_numpy(vector) for vector in vectors])


def _pop_pooling(keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes out the keywords that transformers' pipeline does not know, and returns them."""
    return {name: keywords.pop(name) for name in _POOLING_KEYWORDS if name in keywords}


def _refuse_adapter_names(keywords: dict[str, Any]) -> None:
    if "adapter_names" in keywords:
        raise UnsupportedError("`adapter_names` is not supported by this pipeline: call its model's `set_adapter`")
