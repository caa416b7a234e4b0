"""OpenAI's `/v1/completions`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from optimum_tpu.engine.request import Token
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.exchange import Job, Json, Piece, finite
from optimum_tpu.server.protocols.base import CompletionBody
from optimum_tpu.server.protocols.openai import Envelope, check_limits, finish_reason, make_jobs
from optimum_tpu.text.model import Model
from optimum_tpu.text.stream import Detokenizer


@dataclass(frozen=True)
class _Echo:
    text: str = ""
    offsets: tuple[int, ...] = ()  # of the prompt's tokens in it


class CompletionExchange:
    def __init__(self, body: CompletionBody, model: Model) -> None:
        self._body, self._model = body, model
        single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        prompts: Any = [body.prompt] if single else body.prompt
        check_limits(body, model, len(prompts))
        if body.best_of not in (1, body.n):
            raise InvalidInputError("`best_of` above `n` is not supported here: ask for `n` choices with `logprobs`")
        source = body.response_format.source() if body.response_format else None
        grammar = None if source is None else model.grammars.text(source)
        scores = {"logprobs": body.logprobs, "prompt_logprobs": body.echo and body.logprobs is not None}
        self.jobs: list[Job] = []
        self._echoes: list[_Echo] = []
        for prompt in prompts:
            ids = model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            self.jobs += make_jobs(body, model, ids, body.max_tokens, grammar, model.tokenizer.decode, **scores)
            self._echoes += [self._echo(prompt) if body.echo else _Echo()] * body.n
        self.characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))
        self._begun: set[int] = set()
        self._envelope = Envelope(body, model, self.jobs, "cmpl", "text_completion", "text_completion")

    def reply(self, outputs: list[list[Piece]]) -> Json:
        return self._envelope.reply([self._choice(pieces) for pieces in outputs], outputs)

    def events(self, piece: Piece) -> Iterator[Json | str]:
        choice = self._choice([piece])
        return self._envelope.events([choice] if choice["text"] or choice["logprobs"] or piece.ending else [], piece)

    def _echo(self, prompt: str | list[int]) -> _Echo:
        if isinstance(prompt, str):
            spans = self._model.spans(prompt) if self._body.logprobs is not None else []
            return _Echo(prompt, tuple(start for _, start, _ in spans))
        detokenizer = Detokenizer(partial(self._model.tokenizer.decode, skip_special_tokens=False))
        texts = [detokenizer.push(token) for token in prompt]
        return _Echo("".join(texts) + detokenizer.flush(), tuple(accumulate(map(len, texts[:-1]), initial=0)))

    def _choice(self, pieces: list[Piece]) -> Json:
        index = pieces[0].index
        echo = self._echoes[index]
        text = ("" if index in self._begun else echo.text) + "".join(piece.text for piece in pieces)
        self._begun.add(index)
        logprobs = None
        if self._body.logprobs is not None:
            placed = list(zip(pieces[0].prompt or (), echo.offsets))
            placed += [(piece.token, len(echo.text) + piece.offset) for piece in pieces if piece.token]
            logprobs = {
                "tokens": [self._spell(token.id) for token, _ in placed],
                "token_logprobs": [finite(token.logprob) for token, _ in placed],
                "top_logprobs": [self._top(token) for token, _ in placed],
                "text_offset": [offset for _, offset in placed],
            }
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason(pieces[-1])}

    def _top(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        top: Json = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._spell(id), finite(logprob))  # of two tokens with one spelling, the likelier stays
        return top

    def _spell(self, token: int) -> str:
        """Parts of characters are told apart as OpenAI does it."""
        content = self._model.token_bytes(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
