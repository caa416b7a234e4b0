"""Spells tokens and their logprobs as OpenAI's replies do."""

from collections.abc import Sequence

from optimum_tpu.engine.request import Token
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.schemas import Json

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf


def finite(logprob: float | None) -> float | None:
    """Returns a logprob that JSON can spell."""
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def chat_logprobs(tokens: Sequence[Token], top: int | None, model: RequestMaker) -> list[Json]:
    """Returns an entry for each token of a chat's reply, with at most `top` of the likeliest tokens beside it."""

    def entry(id: int, logprob: float | None) -> Json:
        return {"token": model.token_text(id), "logprob": finite(logprob), "bytes": list(model.token_bytes(id))}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*likely) for likely in token.top[:top]]}
        for token in tokens
    ]


def completion_logprobs(tokens_and_offsets: Sequence[tuple[Token, int]], top: int | None, model: RequestMaker) -> Json:
    """Returns the four lists of a completion's `logprobs`."""
    return {
        "tokens": [_spelling(token.id, model) for token, _ in tokens_and_offsets],
        "token_logprobs": [finite(token.logprob) for token, _ in tokens_and_offsets],
        "top_logprobs": [_top_logprobs(token, top, model) for token, _ in tokens_and_offsets],
        "text_offset": [offset for _, offset in tokens_and_offsets],
    }


def _top_logprobs(token: Token, count: int | None, model: RequestMaker) -> Json | None:
    if token.logprob is None:
        return None
    top: Json = {}
    for id, logprob in (*token.top[:count], (token.id, token.logprob)):
        top.setdefault(_spelling(id, model), finite(logprob))  # of two tokens with one spelling, the likelier stays
    return top


def _spelling(token: int, model: RequestMaker) -> str:
    """Returns a token's text. Parts of characters are spelled as bytes, as OpenAI does it."""
    content = model.token_bytes(token)
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
