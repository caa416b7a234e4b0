"""The model as the server offers it: under a name, and within the server's limits."""

import time
from dataclasses import dataclass, field

from transformers import GenerationConfig

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request
from optimum_tpu.loading.verdicts import Verdict
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import Prompt, RequestMaker
from optimum_tpu.text.tokenizer import Tokenizer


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
        )


class ServedModel(RequestMaker):
    def __init__(self, info: ModelInfo, settings: Settings) -> None:
        super().__init__(info.tokenizer, info.limits, info.generation_config, settings.allow_special_tokens)
        self.info = info
        self.settings = settings
        self.prepare()

    def request(self, prompt: Prompt, parameters: GenerationParameters) -> Request:
        """Returns the engine's request, unless the prompt is longer than the server allows."""
        token_ids = self.encode(prompt)
        self.settings.check("max_input_tokens", "the prompt's length in tokens", len(token_ids))
        return super().request(token_ids, parameters)
