"""One row's work: the request that it makes of the engine, and the result that its updates add up to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from optimum_tpu.batch.rows import Row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.engine.request import Request, Update
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.escaping import RenderedText
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Decode, ReplyDecoder, decode_after

_DEFAULT_SEED = 0
_MAX_LOSS = 700  # its exponential still fits a float
_SCORING = GenerationParameters(max_new_tokens=0, prompt_logprobs=True, use_checkpoint_defaults=False)


class Task(Protocol):
    request: Request
    needs_each_update: bool  # it may end before the engine ends it, so it must see each update at once

    def take(self, update: Update) -> Json | None:
        """Takes the request's next update. Returns the fields of the row's result, as soon as there is one."""


def make_task(row: Row, position: int, settings: Settings, model: TextModel) -> Task:
    if settings.score:
        return _ScoringTask(row, model)
    parameters = _row_parameters(row, position, settings)
    request = model.request(row.prompt, parameters)
    if parameters.stop:
        return _GenerationWithStops(request, model.tokenizer.decode, parameters.stop)
    return _PlainGeneration(request, model.tokenizer.decode)


def _row_parameters(row: Row, position: int, settings: Settings) -> GenerationParameters:
    """Returns the job's parameters, overridden by the row's.

    Rows that share the job's seed draw apart, by position. A row's own seed draws the same wherever it stands.
    """
    parameters = settings.parameters.overridden_by(row.parameters)
    if row.parameters.seed is not None:
        return parameters
    seed = _DEFAULT_SEED if parameters.seed is None else parameters.seed
    return replace(parameters, seed=seed, choice=position)


def _generation_result(request: Request, text: str, generated_tokens: int, cut_short: bool) -> Json:
    return {
        "text": text,
        "finish_reason": "length" if cut_short else "stop",
        "prompt_tokens": len(request.prompt),
        "completion_tokens": generated_tokens,
    }


class _PlainGeneration:
    """Only the engine ends it, so its text is decoded once, at the end."""

    needs_each_update = False

    def __init__(self, request: Request, decode: Decode) -> None:
        self.request = request
        self._decode = decode
        self._tokens: list[int] = []

    def take(self, update: Update) -> Json | None:
        self._tokens += update.tokens
        if not update.finish:
            return None
        ended_with_eos = update.finish == "eos"
        text_tokens = self._tokens[:-1] if ended_with_eos else self._tokens
        text = decode_after(self._decode, list(self.request.prompt), text_tokens)
        return _generation_result(self.request, text, len(self._tokens), cut_short=not ended_with_eos)


class _GenerationWithStops:
    """Its text is decoded as it arrives, so that a stop string ends it at once."""

    needs_each_update = True

    def __init__(self, request: Request, decode: Decode, stop: Sequence[str]) -> None:
        self.request = request
        self._decoder = ReplyDecoder(request, decode, stop)
        self._texts: list[str] = []

    def take(self, update: Update) -> Json | None:
        pieces = self._decoder.push(update)
        self._texts += (piece.text for piece in pieces)
        if not self._decoder.finished:
            return None
        cut_short = pieces[-1].finish_reason == "length"
        return _generation_result(self.request, "".join(self._texts), self._decoder.generated_tokens, cut_short)


class _ScoringTask:
    """Scores the row's completion, or all of its prompt if it has none."""

    needs_each_update = False

    def __init__(self, row: Row, model: TextModel) -> None:
        completion = row.completion or ""
        if isinstance(row.prompt, str):
            text = row.prompt
            encode: Callable[[str], list[int]] = model.tokenizer.encode
            tokens = encode(text + completion)
        else:
            text = rendered = model.render(replace(row.prompt, add_generation_prompt=bool(completion)))
            encode = model.tokenizer.encode_rendered
            tokens = encode(RenderedText(text + completion, rendered.breaks))
        # A token that spans the joint counts as the completion's. The first of all has nothing to be predicted from.
        context_length = _common_prefix_length(encode(text), tokens) if row.completion else 0
        self._first_scored = max(1, context_length)
        if len(tokens) <= self._first_scored:
            raise InvalidInputError("there is nothing to score: the first token has no probability, and none follows")
        self.request = model.request(tokens, _SCORING)

    def take(self, update: Update) -> Json:
        assert update.prompt
        logprobs = [token.logprob for token in update.prompt[self._first_scored :] if token.logprob is not None]
        log_likelihood = sum(logprobs)
        loss = -log_likelihood / len(logprobs)
        if math.isnan(loss) or loss >= _MAX_LOSS:  # JSON has neither NaN nor infinity
            raise InvalidInputError("the perplexity is not finite (float16 can overflow: try bfloat16)")
        return {
            "log_likelihood": log_likelihood,
            "perplexity": math.exp(loss),
            "prompt_tokens": len(update.prompt),
            "scored_tokens": len(logprobs),
        }


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (ours, theirs) in enumerate(zip(first, second)):
        if ours != theirs:
            return index
    return min(len(first), len(second))
