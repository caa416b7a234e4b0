"""What OpenAI's two routes share: sampling, `n`, the envelope of a reply, and usage."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from optimum_tpu import __version__
from optimum_tpu.engine.request import Sampling
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.exchange import Job, Json, Piece
from optimum_tpu.server.protocols.base import OpenAIBody
from optimum_tpu.text.grammar import Grammar
from optimum_tpu.text.model import Model
from optimum_tpu.text.parameters import default_sampling
from optimum_tpu.text.stream import Decode

_SAMPLING = (
    "seed temperature top_p top_k min_p repetition_penalty frequency_penalty presence_penalty logit_bias".split()
)


def check_limits(body: OpenAIBody, model: Model, prompts: int = 1) -> None:
    model.settings.check("max_client_batch_size", "`n` times the number of prompts", body.n * prompts)
    model.settings.check("max_stop_sequences", "the number of `stop` strings", len(body.stop))


def make_jobs(
    body: OpenAIBody,
    model: Model,
    prompt: Sequence[int],
    max_tokens: int | None,
    grammar: Grammar | None,
    decode: Decode,
    **options: object,
) -> list[Job]:
    """The `n` choices for one prompt."""
    if body.min_tokens and grammar:
        raise InvalidInputError("`min_tokens` cannot be used with a grammar, which decides where the text ends")
    sampling = _sampling(body, model)
    first = model.request(prompt, max_tokens, min_new_tokens=body.min_tokens, **options)
    requests = [
        replace(first, sampling=replace(sampling, choice=choice), constraint=grammar and grammar.copy())
        for choice in range(body.n)
    ]
    return [Job(request, decode, body.stop) for request in requests]


def _sampling(body: OpenAIBody, model: Model) -> Sampling:
    given = {name: value for name in _SAMPLING if (value := getattr(body, name)) is not None}
    if body.top_k == -1:  # vLLM's way to switch it off
        given["top_k"] = 0
    sampling = replace(default_sampling(model.loaded.generation_config), **given)
    if body.temperature is None and (sampling.top_k or sampling.top_p < 1 or sampling.min_p):
        return replace(sampling, temperature=sampling.temperature or 1.0)  # or they would do nothing
    return sampling


def finish_reason(piece: Piece) -> str | None:
    return piece.ending and ("length" if piece.ending == "length" else "stop")


class Envelope:
    """Goes around the choices of one request."""

    def __init__(self, body: OpenAIBody, model: Model, jobs: list[Job], id: str, whole: str, chunk: str) -> None:
        self._head = {
            "id": f"{id}-{uuid.uuid4().hex}",
            "object": chunk if body.stream else whole,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": f"optimum-tpu-{__version__}",
        }
        self._include_usage = body.stream_options.include_usage
        self._prompt_tokens = sum(len(job.request.prompt) for job in jobs[:: body.n])
        self._running, self._streamed_tokens = len(jobs), 0

    def reply(self, choices: list[Json], outputs: list[list[Piece]]) -> Json:
        tokens = sum(piece.token is not None for pieces in outputs for piece in pieces)
        return {**self._head, "choices": choices, "usage": self._usage(tokens)}

    def events(self, choices: list[Json], piece: Piece) -> Iterator[Json | str]:
        for choice in choices:
            yield {**self._head, "choices": [choice], "usage": None}
        self._streamed_tokens += piece.token is not None
        self._running -= piece.ending is not None
        if not self._running:
            if self._include_usage:
                yield {**self._head, "choices": [], "usage": self._usage(self._streamed_tokens)}
            yield "[DONE]"

    def _usage(self, tokens: int) -> Json:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
