"""OpenAI's `/v1/embeddings`."""

import base64
from typing import Literal

import numpy as np
from pydantic import Field

from optimum_tpu.engine.hidden import States
from optimum_tpu.engine.request import Update
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.base import Body, ModelName, OneOrMorePrompts, Positive, each_prompt
from optimum_tpu.text.embedding import Embedder, EmbeddingOptions
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece, ReplyDecoder


class EmbeddingsBody(Body):
    input: OneOrMorePrompts
    model: ModelName = None
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = Field(None, description="One of the checkpoint's prompts, such as `query`")
    truncate: bool = Field(False, description="Drop the end of a text that is too long")
    user: str | None = None


class _StatesDecoder(ReplyDecoder):
    """Keeps what the engine pooled. There is no token to decode."""

    pooled: States | None = None

    def push(self, update: Update) -> list[Piece]:
        self.pooled = update.hidden_states
        return super().push(update)


class EmbeddingsExchange:
    """A request to `/v1/embeddings`."""

    def __init__(self, body: EmbeddingsBody, model: ServedModel) -> None:
        model = model.named(body.model)
        inputs = each_prompt(body.input)
        model.settings.check("max_client_batch_size", "the number of inputs", len(inputs))
        options = EmbeddingOptions(body.prompt_name, body.dimensions, body.truncate)
        self._embedder = Embedder(model, model.embedding_recipe, options)
        requests = [self._embedder.request(self._embedder.encode(x) if isinstance(x, str) else x) for x in inputs]
        self._states = [_StatesDecoder(request, model.tokenizer.decode) for request in requests]
        self.decoders: list[ReplyDecoder] = list(self._states)
        self.prompt_characters = sum(len(x) for x in inputs if isinstance(x, str))
        self._name = model.name
        self._as_base64 = body.encoding_format == "base64"

    def reply(self, outputs: list[list[Piece]]) -> Json:
        vectors = (self._embedder.embedding(x.request, x.pooled) for x in self._states)
        data = [
            {"object": "embedding", "index": index, "embedding": self._spelled(vector)}
            for index, vector in enumerate(vectors)
        ]
        tokens = sum(len(decoder.request.prompt) for decoder in self.decoders)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self._name, "usage": usage}

    def _spelled(self, vector: np.ndarray) -> str | list[float]:
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._as_base64 else vector.tolist()
