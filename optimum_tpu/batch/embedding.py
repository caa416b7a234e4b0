"""The task of a row whose text is embedded."""

from collections.abc import Sequence

from optimum_tpu.batch.outcomes import Embedding
from optimum_tpu.engine.request import Update
from optimum_tpu.text.embedding import Embedder


class EmbeddingTask:
    needs_each_update = False

    def __init__(self, embedder: Embedder, adapter: str | None, tokens: Sequence[int]) -> None:
        self._embedder = embedder
        self.requests = [embedder.request(tokens, adapter)]

    def has_ended(self, index: int) -> bool:
        return False

    def take(self, update: Update) -> Embedding:
        (request,) = self.requests
        return Embedding(self._embedder.embedding(request, update.hidden_states).tolist(), len(request.prompt))
