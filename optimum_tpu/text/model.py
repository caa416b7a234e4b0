"""The model that is served, with all that the protocols need to know of it."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.loading.load import Loaded
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.chat.formats import Dialect
from optimum_tpu.text.grammar import Grammars
from optimum_tpu.text.parameters import eos_token_ids
from optimum_tpu.text.tokenizer import Tokenizer


class Model:
    def __init__(
        self, name: str, loaded: Loaded, tokenizer: Tokenizer, settings: Settings, commit: str | None = None
    ) -> None:
        self.name, self.loaded, self.tokenizer, self.settings = name, loaded, tokenizer, settings
        self.engine, self.commit, self.created = loaded.engine, commit, int(time.time())
        inner = tokenizer.inner
        # As in TGI. Some checkpoints name the token that ends a turn in the tokenizer alone.
        self.eos = eos_token_ids(loaded.generation_config) | ({inner.eos_token_id} - {None})
        self.special = {id: token.content for id, token in inner.added_tokens_decoder.items() if token.special}
        self.grammars = Grammars(inner, self.engine.limits.vocab_size, self.eos)
        self.dialect = Dialect.of(tokenizer)
        self.token_bytes = lru_cache(2**16)(self._token_bytes)

    def request(self, prompt: Sequence[int], max_new_tokens: int | None, **options: Any) -> Request:
        """With no `max_new_tokens`, it may fill the context."""
        self.settings.check("max_input_tokens", "the prompt's length in tokens", len(prompt))
        if max_new_tokens is None:
            max_new_tokens = max(1, self.engine.limits.max_total_tokens - len(prompt))
        request = Request(prompt, max_new_tokens, eos_token_ids=self.eos, **options)
        self.engine.limits.check(request)
        return request

    def spans(self, text: str, add_special_tokens: bool = True) -> list[tuple[int, int, int]]:
        """Each token's id, and where it starts and stops in `text`."""
        if not self.tokenizer.inner.is_fast:
            raise InvalidInputError("this model's tokenizer does not say where its tokens lie in the text")
        ids = self.tokenizer.encode(text, add_special_tokens)  # which also refuses what is not Unicode
        options = {"add_special_tokens": add_special_tokens, "return_offsets_mapping": True, "verbose": False}
        offsets = self.tokenizer.inner(text, **options)["offset_mapping"]
        return [(id, start, stop) for id, (start, stop) in zip(ids, offsets)]

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def _token_bytes(self, token: int) -> bytes:
        """Decoding one token by itself would lose SentencePiece's leading space, and any part of a character."""
        if self.grammars.vocabulary and not self.grammars.vocabulary.is_special_token(token):
            return self.grammars.vocabulary.decode_bytes([token])
        return self.tokenizer.decode([token], skip_special_tokens=False).encode()
