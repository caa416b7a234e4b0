"""transformers' feature-extraction pipeline, which can also pool as sentence-transformers does."""

from typing import Any

import torch
import transformers
from torch import Tensor

from optimum_tpu.api import forward
from optimum_tpu.api.cache import CacheHandle
from optimum_tpu.api.prompts import Prompts
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.embedding import Embedder, EmbeddingOptions
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer

_POOLING_KEYWORDS = ("pool", "prompt_name", "dimensions")


class FeatureExtractionPipeline(transformers.FeatureExtractionPipeline):
    """Gives each token's last hidden state, as transformers' does. With `pool=True` it gives one for each text."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._pooling = {name: keywords.pop(name) for name in _POOLING_KEYWORDS if name in keywords}
        super().__init__(*arguments, **keywords)

    def __call__(self, inputs: Any, **keywords: Any) -> Any:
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
        assert hidden is not None
        return (hidden[0].to(model.dtype),)

    def _embed(
        self,
        inputs: Any,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncation: bool | None = None,
        return_tensors: bool | None = None,
        batch_size: int | None = None,  # the engine batches by itself
    ) -> Any:
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        if not (texts and all(isinstance(text, str) for text in texts)):
            raise InvalidInputError("the pipeline takes a text, or a list of texts")
        truncates = self._preprocess_params.get("truncation") if truncation is None else truncation
        model = TextModel(self.model._loaded, Tokenizer(self.tokenizer))
        embedder = Embedder(model, model.embedding_recipe, EmbeddingOptions(prompt_name, dimensions, bool(truncates)))
        requests = [embedder.request(embedder.encode(text), self.model._default_adapter) for text in texts]
        pooled = {update.index: update.hidden_states for update in model.engine.stream(requests)}
        vectors = torch.stack([torch.from_numpy(embedder.embedding(x, pooled[i])) for i, x in enumerate(requests)])
        result = vectors[0] if isinstance(inputs, str) else vectors
        as_tensor = self._postprocess_params.get("return_tensors") if return_tensors is None else return_tensors
        return result if as_tensor else result.tolist()
