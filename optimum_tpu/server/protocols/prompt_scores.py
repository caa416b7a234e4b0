"""The logprobs of a prompt on OpenAI's routes: computed once for all its choices, and bounded."""

from collections.abc import Sequence
from dataclasses import replace

from optimum_tpu.engine.request import Token
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.model import ServedModel
from optimum_tpu.text.logprobs import finite
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import ReplyDecoder

MAX_PROMPT_LOGPROBS = 250_000  # in one reply, where they take about 10 MB


def score_prompts(first_choices: Sequence[ReplyDecoder], top: int, copies: int = 1) -> None:
    """Has each prompt's first choice score it, with the `top` likeliest tokens. The reply holds `copies` of that.

    One logprob for each token, which is what an evaluation asks for, is bounded by the size of the body alone.
    """
    for_each_token = max(top, 1) * copies
    count = for_each_token * sum(len(decoder.request.prompt) for decoder in first_choices)
    if for_each_token > 1 and count > MAX_PROMPT_LOGPROBS:
        product = "the prompts' tokens times `n` times `logprobs` (with `echo`) or `prompt_logprobs`"
        raise InvalidInputError(f"{product} can be at most {MAX_PROMPT_LOGPROBS}, not {count}")
    for decoder in first_choices:
        request = decoder.request
        decoder.request = replace(request, prompt_logprobs=True, logprobs=max(top, request.logprobs or 0))


def prompt_logprobs(prompt: Sequence[Token], top: int, model: ServedModel) -> list[Json | None]:
    """Returns vLLM's `prompt_logprobs`: for each token but the first, itself and the likeliest tokens, by id."""
    return [None, *(_candidates(token, top, model) for token in prompt[1:])]


def _candidates(token: Token, top: int, model: ServedModel) -> Json:
    """Returns one position's entries. The engine gives no rank to a token that is not among the likeliest."""
    likeliest = token.top[:top]
    ranks = {id: rank for rank, (id, _) in enumerate(likeliest, 1)}
    return {
        str(id): {"logprob": finite(logprob), "rank": ranks.get(id), "decoded_token": model.token_text(id)}
        for id, logprob in ((token.id, token.logprob), *likeliest)
    }
