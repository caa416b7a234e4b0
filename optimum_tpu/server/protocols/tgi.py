"""text-generation-inference's own protocol."""

import math
from statistics import fmean
from typing import Annotated, TypeVar

from pydantic import Field

from optimum_tpu.engine.request import Token
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.encoding import BLANK, encode, template
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.base import (
    Body,
    Penalty,
    Positive,
    ResponseFormat,
    Seed,
    Stops,
    Text,
    TopK,
    TopLogprobs,
    refused_if_set,
)
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.logprobs import finite
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece, ReplyDecoder
from optimum_tpu.text.tokenizer import Tokenizer

T = TypeVar("T")
_FINISH_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}
_PLAIN_TOKEN = {"id": BLANK, "text": BLANK, "logprob": BLANK, "special": False}
_PLAIN_EVENT = template({"index": BLANK, "token": _PLAIN_TOKEN, "generated_text": None, "details": None})


class GenerateParameters(Body):
    do_sample: bool = False
    temperature: float | None = None
    top_k: TopK = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: Penalty = 0.0
    seed: Seed | None = None
    best_of: Positive = 1
    max_new_tokens: Positive | None = None
    truncate: Positive | None = None
    stop: Stops = Field(default_factory=list)
    grammar: ResponseFormat | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopLogprobs = 0
    watermark: Annotated[bool, refused_if_set("no watermark is applied")] = False
    adapter_id: str = ""

    @property
    def wants_details(self) -> bool:
        return self.details or self.decoder_input_details


class GenerateBody(Body):
    inputs: Text
    parameters: GenerateParameters = GenerateParameters(do_sample=True)
    stream: bool = False
    model: str | None = None
    options: Json | None = Field(None, description="For the hosted Inference API's cache, and unused")


class GenerateExchange:
    """A request to `/generate` or `/generate_stream`.

    `at_root` asks for the manners of `POST /`: a reply in a list, which by default begins with the prompt.
    """

    def __init__(self, body: GenerateBody, model: ServedModel, at_root: bool = False) -> None:
        given = body.parameters
        _check(body, model.settings)
        if given.adapter_id and not model.adapter_names:
            raise InvalidInputError("`adapter_id` needs a server that was started with --lora-adapters")
        model = model.named(given.adapter_id or body.model)
        self._given = given
        self._model = model
        self._special_tokens = model.tokenizer.special_tokens
        self._at_root = at_root
        return_full_text = at_root if given.return_full_text is None else given.return_full_text
        self._text_prefix = body.inputs if return_full_text else ""
        self._streamed_texts: list[str] = []
        self.prompt_characters = len(body.inputs)

        if not given.truncate:
            model.check_length(body.inputs)
        prompt = _truncated(model.tokenizer.encode(body.inputs), given.truncate)
        parameters = _generation_parameters(body, model)
        # Each draws its own seed, which repeats it when sent back.
        requests = [model.request(prompt, parameters) for _ in range(given.best_of)]
        is_greedy = not requests[0].sampling.temperature
        if given.best_of > 1 and (is_greedy or body.stream or given.seed is not None):
            raise InvalidInputError("`best_of` above 1 needs sampling, and takes neither a `seed` nor streaming")
        decode = model.tokenizer.decode
        self.decoders = [ReplyDecoder(request, decode, parameters.stop, keep_stop=True) for request in requests]

    def reply(self, outputs: list[list[Piece]]) -> Json | list[Json]:
        best, *others = _ranked(outputs)
        reply: Json = {"generated_text": self._text(best)}
        if self._given.wants_details:
            reply["details"] = self._details(best)
            if others:
                sequences = [{"generated_text": self._text(other), **self._details(other)} for other in others]
                reply["details"]["best_of_sequences"] = sequences
        return [reply] if self._at_root else reply

    def prediction(self, outputs: list[list[Piece]]) -> str:
        """Returns the reply as the one text that Vertex AI takes."""
        best, *_ = _ranked(outputs)
        return self._text(best)

    def events(self, piece: Piece) -> list[str]:
        self._streamed_texts.append(piece.text)
        count = len(self._streamed_texts)
        token = _token_of(piece)
        is_plain = not (piece.finish_reason or self._given.top_n_tokens or token.id in self._special_tokens)
        if is_plain and token.logprob is not None and math.isfinite(token.logprob):
            return [_PLAIN_EVENT % (count, token.id, encode(piece.text), finite(token.logprob))]
        event: Json = {"index": count, "token": self._token(piece), "generated_text": None, "details": None}
        if self._given.top_n_tokens:
            event["top_tokens"] = self._top_tokens(piece)
        if piece.finish_reason:
            event["generated_text"] = self._text_prefix + "".join(self._streamed_texts)
            if self._given.wants_details:
                request = self.decoders[piece.index].request
                event["details"] = {**self._summary(piece, count), "input_length": len(request.prompt)}
        return [encode(event)]

    def _text(self, pieces: list[Piece]) -> str:
        return self._text_prefix + "".join(piece.text for piece in pieces)

    def _summary(self, last: Piece, generated_tokens: int) -> Json:
        """Returns the details that a whole reply and a stream have in common."""
        assert last.finish_reason
        sampling = self.decoders[last.index].request.sampling
        return {
            "finish_reason": _FINISH_REASONS[last.finish_reason],
            "generated_tokens": generated_tokens,
            "seed": sampling.seed if sampling.temperature else None,
        }

    def _details(self, pieces: list[Piece]) -> Json:
        details = self._summary(pieces[-1], len(pieces))
        details["prefill"] = [
            {"id": token.id, "text": self._model.token_text(token.id), "logprob": finite(token.logprob)}
            for token in pieces[0].prompt or ()
        ]
        details["tokens"] = [self._token(piece) for piece in pieces]
        if self._given.top_n_tokens:
            details["top_tokens"] = [self._top_tokens(piece) for piece in pieces]
        return details

    def _token(self, piece: Piece) -> Json:
        token = _token_of(piece)
        return self._token_entry(token.id, token.logprob, piece.text)

    def _top_tokens(self, piece: Piece) -> list[Json]:
        return [self._token_entry(id, logprob, self._model.token_text(id)) for id, logprob in _token_of(piece).top]

    def _token_entry(self, id: int, logprob: float | None, text: str) -> Json:
        special = self._special_tokens
        return {"id": id, "text": special.get(id, text), "logprob": finite(logprob), "special": id in special}


def tokenize(body: GenerateBody, model: ServedModel) -> list[Json]:
    """Returns the reply of `/tokenize`."""
    model.for_counting().check_length(body.inputs)
    return _truncated(token_listing(body.inputs, model.tokenizer), body.parameters.truncate)


def token_listing(text: str, tokenizer: Tokenizer, add_special_tokens: bool = True) -> list[Json]:
    """Returns each token of a text, with its place in it."""
    return [
        {"id": span.id, "text": text[span.start : span.stop], "start": span.start, "stop": span.stop}
        for span in tokenizer.spans(text, add_special_tokens)
    ]


def _check(body: GenerateBody, settings: Settings) -> None:
    given = body.parameters
    settings.check("max_best_of", "`best_of`", given.best_of)
    settings.check("max_top_n_tokens", "`top_n_tokens`", given.top_n_tokens)
    settings.check("max_stop_sequences", "the number of `stop` strings", len(given.stop))
    if given.decoder_input_details and body.stream:
        raise InvalidInputError("`decoder_input_details` is not supported when streaming")


def _generation_parameters(body: GenerateBody, model: ServedModel) -> GenerationParameters:
    given = body.parameters
    source = given.grammar.source() if given.grammar else None
    needs_logprobs = given.wants_details or body.stream or given.best_of > 1
    return GenerationParameters(
        max_new_tokens=given.max_new_tokens,
        stop=tuple(given.stop),
        # TGI's clients send `do_sample: false` and `temperature: 1` to mean that they ask for nothing.
        do_sample=True if given.do_sample else None,
        temperature=None if given.temperature == 1 else given.temperature,
        top_k=given.top_k,
        top_p=given.top_p,
        typical_p=given.typical_p,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        seed=given.seed,
        grammar=None if source is None else model.grammars.for_text(source),
        logprobs=given.top_n_tokens if needs_logprobs else None,
        prompt_logprobs=given.decoder_input_details,
        fill_context=True,
        use_checkpoint_defaults=False,
    )


def _truncated(tokens: list[T], keep_last: int | None) -> list[T]:
    return tokens[-keep_last:] if keep_last else tokens


def _ranked(outputs: list[list[Piece]]) -> list[list[Piece]]:
    """Returns the sequences by their mean logprob, the best first."""
    return sorted(outputs, key=_mean_logprob, reverse=True)


def _mean_logprob(pieces: list[Piece]) -> float:
    return fmean(_token_of(piece).logprob or 0 for piece in pieces)


def _token_of(piece: Piece) -> Token:
    assert piece.token, "this protocol always asks for a token"
    return piece.token
