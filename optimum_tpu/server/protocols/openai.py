"""What OpenAI's two routes share: the sampling parameters, `n`, the envelope of a reply, and usage."""

import time
import uuid
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any

from pydantic import Field, StrictInt, ValidatorFunctionWrapHandler, WrapValidator

from optimum_tpu import __version__
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.encoding import encode
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.base import (
    Body,
    Count,
    ModelName,
    Penalty,
    Positive,
    ResponseFormat,
    Seed,
    Stops,
    TopK,
    TopLogprobs,
    refused_if_set,
)
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.chat.decoder import ChatDecoder
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import GrammarSource, Json
from optimum_tpu.text.stream import Piece, ReplyDecoder

MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 300_000  # over all of a request's sequences: one of them can bias a whole vocabulary
_FINISH_REASONS = {"length": "length", "eos": "stop", "stop": "stop"}
_ENTRIES_AT_ONCE = 256


def _fail_fast(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validates an object a few entries at a time. Only the newest pydantic can stop at a dict's first fault."""
    if not isinstance(value, dict):
        return validate(value)
    valid = {}
    entries = iter(value.items())
    while some := dict(islice(entries, _ENTRIES_AT_ONCE)):
        valid.update(validate(some))
    return valid


LogitBias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], WrapValidator(_fail_fast)]
StopTokenIds = Annotated[list[StrictInt], Field(max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Annotated[bool, refused_if_set("events are not padded")] = False


class OpenAIBody(Body):
    model: ModelName = None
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
    logit_bias: LogitBias | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: StopTokenIds = Field(default_factory=list)
    return_token_ids: bool = False
    prompt_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None

    @property
    def reports_each_token(self) -> bool:
        """Whether a stream's chunks tell of their tokens, even apart from `logprobs`."""
        return self.return_token_ids or self.stream_options.continuous_usage_stats

    def check(self, settings: Settings, prompts: int = 1) -> None:
        """Refuses a request that is past a limit, or whose fields exclude each other."""
        settings.check("max_client_batch_size", "`n` times the number of prompts", self.n * prompts)
        settings.check("max_stop_sequences", "the number of `stop` strings", len(self.stop))
        biases = len(self.logit_bias or ()) * self.n * prompts
        if biases > MAX_LOGIT_BIASES:
            product = "the entries of `logit_bias` times `n` times the number of prompts"
            raise InvalidInputError(f"{product} can be at most {MAX_LOGIT_BIASES}, not {biases}")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidInputError("`prompt_logprobs` is not supported when streaming")

    def grammar_source(self) -> GrammarSource | None:
        return self.response_format.source() if self.response_format else None

    def shared_parameters(self) -> GenerationParameters:
        """Returns the parameters that both routes spell alike."""
        return GenerationParameters(
            min_new_tokens=self.min_tokens,
            stop=tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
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


def finish_reason(piece: Piece) -> str | None:
    return _FINISH_REASONS[piece.finish_reason] if piece.finish_reason else None


def token_ids(pieces: list[Piece]) -> list[int]:
    return [piece.token.id for piece in pieces if piece.token]


class Envelope:
    """Wraps the choices of one request with its id, its model and its usage."""

    def __init__(
        self, body: OpenAIBody, model: ServedModel, decoders: Sequence[ReplyDecoder], id_prefix: str, object_type: str
    ) -> None:
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": f"optimum-tpu-{__version__}",
        }
        self._options = body.stream_options
        self._decoders = decoders
        self._first_choices = decoders[:: body.n]  # a prompt counts once, however many choices it has
        self._unfinished = len(decoders)
        self._streamed_tokens = [0] * len(decoders)  # a decoder's own count runs ahead of the stream

    def reply(self, choices: list[Json]) -> Json:
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunk(self, choice: Json) -> Json:
        return {**self._head, "choices": [choice], "usage": None}

    def events(self, choice: Json | None, piece: Piece, **fields: Any) -> list[str]:
        """Returns the chunk of a piece, if it has a `choice` to tell, and the stream's end after the last piece."""
        if self._options.continuous_usage_stats:
            fields["usage"] = self._usage_so_far(piece)
        events = [encode(self.chunk(choice) | fields)] if choice else []
        if piece.finish_reason:
            self._unfinished -= 1
        if not self._unfinished:
            if self._options.include_usage:
                events.append(encode(self.reply(choices=[])))
            events.append("[DONE]")
        return events

    def _usage(self) -> Json:
        prompt_tokens = sum(len(decoder.request.prompt) for decoder in self._first_choices)
        completion_tokens = sum(decoder.generated_tokens for decoder in self._decoders)
        cached_tokens = sum(decoder.cached_tokens for decoder in self._first_choices)
        chat_decoders = [decoder for decoder in self._decoders if isinstance(decoder, ChatDecoder)]
        return {
            **_token_counts(prompt_tokens, completion_tokens),
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(x.reasoning_tokens for x in chat_decoders)},
        }

    def _usage_so_far(self, piece: Piece) -> Json:
        """Counts a piece, and returns the usage of its own choice up to it."""
        if piece.token:
            self._streamed_tokens[piece.index] += 1
        return _token_counts(len(self._decoders[piece.index].request.prompt), self._streamed_tokens[piece.index])


def _token_counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
