"""The model as the server offers it: under a name, and within the server's limits."""

import time

from optimum_tpu.engine.request import Request
from optimum_tpu.loading.load import Loaded
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import Prompt, TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.tokenizer import Tokenizer


class ServedModel(TextModel):
    def __init__(
        self, name: str, loaded: Loaded, tokenizer: Tokenizer, settings: Settings, commit: str | None = None
    ) -> None:
        super().__init__(loaded, tokenizer)
        self.name = name
        self.settings = settings
        self.commit = commit
        self.created = int(time.time())
        self.prepare()

    def request(self, prompt: Prompt, parameters: GenerationParameters) -> Request:
        """Returns the engine's request, unless the prompt is longer than the server allows."""
        token_ids = self.encode(prompt)
        self.settings.check("max_input_tokens", "the prompt's length in tokens", len(token_ids))
        return super().request(token_ids, parameters)
