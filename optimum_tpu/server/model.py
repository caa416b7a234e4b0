"""The model as the server offers it: under a name, and within the server's limits."""

import time
from copy import copy
from dataclasses import dataclass, field, replace

from transformers import GenerationConfig

from optimum_tpu.checkpoint.sentence_files import EmbeddingRecipe
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import ContextLengthError, InvalidInputError, OptimumTPUError
from optimum_tpu.loading.verdicts import Verdict
from optimum_tpu.options import BASE_ADAPTER
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import Prompt, RequestMaker
from optimum_tpu.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 262_144  # on the routes that only tokenize, unless twice the context is more
_NAMES_OF_THE_BASE = (None, "", "tgi", BASE_ADAPTER)  # besides its id. TGI's examples send `tgi`.


@dataclass(frozen=True)
class ModelInfo:
    """All that the routes need of a loaded model. It holds no device, so it can be sent to another process."""

    name: str
    commit: str | None
    tokenizer: Tokenizer
    limits: Limits
    generation_config: GenerationConfig
    devices: int
    device_kind: str
    verdicts: tuple[Verdict, ...]
    adapter_names: tuple[str, ...] = ()
    embedding: EmbeddingRecipe | str = field(default_factory=EmbeddingRecipe)  # or why there is none
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def of(cls, model: TextModel, name: str, commit: str | None = None) -> "ModelInfo":
        return cls(
            name=name,
            commit=commit,
            tokenizer=model.tokenizer,
            limits=model.limits,
            generation_config=model.loaded.generation_config,
            devices=model.loaded.runtime.devices,
            device_kind=model.loaded.runtime.device_kind,
            verdicts=model.loaded.verdicts,
            adapter_names=model.loaded.adapter_names,
            embedding=_embedding_of(model),
        )

    @property
    def can_embed(self) -> bool:
        return isinstance(self.embedding, EmbeddingRecipe)


def _embedding_of(model: TextModel) -> EmbeddingRecipe | str:
    """Returns the model's recipe for embeddings, or why it has none. Such a model can still generate."""
    try:
        return model.embedding_recipe
    except OptimumTPUError as error:
        return str(error)


class ServedModel(RequestMaker):
    """Makes requests within the server's limits, for the base model or for one of its adapters."""

    def __init__(self, info: ModelInfo, settings: Settings) -> None:
        super().__init__(info.tokenizer, info.limits, info.generation_config, settings.allow_special_tokens)
        self.info = info
        self.settings = settings
        self._adapter: str | None = None
        self._only_counts = False
        self.prepare()

    @property
    def name(self) -> str:
        return self._adapter or self.info.name

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self.info.adapter_names

    @property
    def max_prompt_tokens(self) -> int:
        return min(self.settings.max_input_tokens or self.limits.max_total_tokens, self.limits.max_total_tokens)

    @property
    def embedding_recipe(self) -> EmbeddingRecipe:
        if isinstance(self.info.embedding, str):
            raise InvalidInputError(self.info.embedding)
        return self.info.embedding

    def named(self, name: str | None) -> "ServedModel":
        """Returns the model that a body's `model` asks for.

        Without adapters any name will do. With them, a misspelt one must not get the base model's answer.
        """
        if name in self.adapter_names:
            model = copy(self)
            model._adapter = name
            return model
        if self.adapter_names and name not in (self.info.name, *_NAMES_OF_THE_BASE):
            known = ", ".join((self.info.name, *self.adapter_names))
            raise ApiError("not_found", f"no model or adapter of that name is served: these are {known}", "model")
        return self

    def for_counting(self) -> "ServedModel":
        """Returns the model for the routes that only tokenize. Clients ask them about texts that may not fit."""
        model = copy(self)
        model._only_counts = True
        return model

    def check_length(self, text: str) -> None:
        context = self.limits.max_total_tokens
        if self._only_counts:
            self._refuse_past(text, max(MAX_COUNTED_TOKENS, 2 * context), "the most that are counted", may_guess=False)
        elif self.settings.max_input_tokens and self.settings.max_input_tokens < context:
            self._refuse_past(text, self.settings.max_input_tokens, "--max-input-tokens")
        else:
            super().check_length(text)

    def request(self, prompt: Prompt, parameters: GenerationParameters) -> Request:
        """Returns the engine's request, unless the prompt is longer than the server allows."""
        token_ids = self.encode(prompt)
        self.settings.check("max_input_tokens", "the prompt's length in tokens", len(token_ids), ContextLengthError)
        return super().request(token_ids, replace(parameters, adapter=self._adapter) if self._adapter else parameters)
