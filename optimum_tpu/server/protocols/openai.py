"""What OpenAI's two routes share: the sampling parameters, `n`, the envelope of a reply, and usage."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from optimum_tpu import __version__
from optimum_tpu.server.encoding import encode
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.base import (
    Body,
    Count,
    Penalty,
    Positive,
    ResponseFormat,
    Seed,
    Stops,
    TopK,
    refused_if_set,
)
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import GrammarSource, Json
from optimum_tpu.text.stream import Decode, Piece, ReplyDecoder

_FINISH_REASONS = {"length": "length", "eos": "stop", "stop": "stop"}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, refused_if_set("events are not padded")] = False


class OpenAIBody(Body):
    model: str | None = Field(None, description="Any name will do")
    n: Positive = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stops = Field(default_factory=list)
    seed: Seed | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: TopK | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    min_tokens: Count = 0
    response_format: ResponseFormat | None = None
    user: str | None = None

    def check_limits(self, settings: Settings, prompts: int = 1) -> None:
        settings.check("max_client_batch_size", "`n` times the number of prompts", self.n * prompts)
        settings.check("max_stop_sequences", "the number of `stop` strings", len(self.stop))

    def grammar_source(self) -> GrammarSource | None:
        return self.response_format.source() if self.response_format else None

    def shared_parameters(self) -> GenerationParameters:
        """Returns the parameters that both routes spell alike."""
        return GenerationParameters(
            min_new_tokens=self.min_tokens,
            stop=tuple(self.stop),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            fill_context=True,
        )


def choice_decoders(
    model: ServedModel, prompt: Sequence[int], parameters: GenerationParameters, n: int, decode: Decode
) -> list[ReplyDecoder]:
    """Returns a request and its decoder for each of the `n` choices of one prompt."""
    requests = [model.request(prompt, replace(parameters, choice=choice)) for choice in range(n)]
    return [ReplyDecoder(request, decode, parameters.stop) for request in requests]


def finish_reason(piece: Piece) -> str | None:
    return _FINISH_REASONS[piece.finish_reason] if piece.finish_reason else None


class Envelope:
    """Wraps the choices of one request with its id, its model and its usage."""

    def __init__(
        self, body: OpenAIBody, model: ServedModel, decoders: list[ReplyDecoder], id_prefix: str, object_type: str
    ) -> None:
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": model.info.name,
            "system_fingerprint": f"optimum-tpu-{__version__}",
        }
        self._include_usage = body.stream_options.include_usage
        self._decoders = decoders
        first_choices = decoders[:: body.n]  # a prompt counts once, however many choices it has
        self._prompt_tokens = sum(len(decoder.request.prompt) for decoder in first_choices)
        self._unfinished = len(decoders)

    def reply(self, choices: list[Json]) -> Json:
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunk(self, choice: Json) -> Json:
        return {**self._head, "choices": [choice], "usage": None}

    def events(self, choice: Json | None, piece: Piece) -> list[str]:
        """Returns the chunk of a piece, if it has a `choice` to tell, and the stream's end after the last piece."""
        events = [encode(self.chunk(choice))] if choice else []
        if piece.finish_reason:
            self._unfinished -= 1
        if not self._unfinished:
            if self._include_usage:
                events.append(encode(self.reply(choices=[])))
            events.append("[DONE]")
        return events

    def _usage(self) -> Json:
        completion_tokens = sum(decoder.generated_tokens for decoder in self._decoders)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
        }
