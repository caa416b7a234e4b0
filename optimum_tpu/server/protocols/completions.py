"""OpenAI's `/v1/completions`."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, StrictInt

from optimum_tpu.engine.request import Token
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.encoding import BLANK, encode, template
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.base import Count, Positive, Text, TopLogprobs, finite, refused_if_set
from optimum_tpu.server.protocols.openai import Envelope, OpenAIBody, choice_decoders, finish_reason
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Detokenizer, Piece, ReplyDecoder

TokenIds = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]


class CompletionBody(OpenAIBody):
    prompt: Text | TokenIds | Annotated[list[Text | TokenIds], Field(min_length=1, fail_fast=True)]
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Positive = 1
    suffix: Annotated[str, refused_if_set("write the model's fill-in tokens in the prompt")] = ""

    def prompts(self) -> list[str | list[int]]:
        """Returns the prompts as a list, even if there is only one."""
        prompt: Any = self.prompt
        is_single = isinstance(prompt, str) or isinstance(prompt[0], int)
        return [prompt] if is_single else prompt


@dataclass(frozen=True)
class _Echo:
    """A prompt as the reply repeats it."""

    text: str = ""
    offsets: tuple[int, ...] = ()  # of the prompt's tokens in the text


class CompletionExchange:
    """A request to `/v1/completions`. Its choices go prompt by prompt."""

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        self._body = body
        self._model = model
        prompts = body.prompts()
        body.check_limits(model.settings, len(prompts))
        if body.best_of not in (1, body.n):
            raise InvalidInputError("`best_of` above `n` is not supported here: ask for `n` choices with `logprobs`")
        source = body.grammar_source()
        parameters = replace(
            body.shared_parameters(),
            max_new_tokens=body.max_tokens,
            grammar=None if source is None else model.grammars.for_text(source),
            logprobs=body.logprobs,
            prompt_logprobs=body.echo and body.logprobs is not None,
        )
        self.decoders: list[ReplyDecoder] = []
        self._echoes: list[_Echo] = []  # for each choice
        for prompt in prompts:
            self.decoders += choice_decoders(model, model.encode(prompt), parameters, body.n, model.tokenizer.decode)
            echo = self._echo(prompt) if body.echo else _Echo()
            self._echoes += [echo] * body.n
        self.prompt_characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))
        self._begun: set[int] = set()  # the choices that have been sent their echo
        self._envelope = Envelope(body, model, self.decoders, id_prefix="cmpl", object_type="text_completion")
        plain_choice = {"index": BLANK, "text": BLANK, "logprobs": None, "finish_reason": None}
        self._plain_chunk = template(self._envelope.chunk(plain_choice))

    def reply(self, outputs: list[list[Piece]]) -> Json:
        return self._envelope.reply([self._choice(pieces) for pieces in outputs])

    def events(self, piece: Piece) -> list[str]:
        if piece.index in self._begun and not piece.finish_reason and self._body.logprobs is None:
            return [self._plain_chunk % (piece.index, encode(piece.text))] if piece.text else []
        choice = self._choice([piece])
        has_news = choice["text"] or choice["logprobs"] or piece.finish_reason
        return self._envelope.events(choice if has_news else None, piece)

    def _echo(self, prompt: str | list[int]) -> _Echo:
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            spans = tokenizer.spans(prompt) if self._body.logprobs is not None else []
            return _Echo(prompt, tuple(span.start for span in spans))
        detokenizer = Detokenizer(partial(tokenizer.decode, skip_special_tokens=False))
        texts = [detokenizer.push(token) for token in prompt]
        offsets = accumulate(map(len, texts[:-1]), initial=0)
        return _Echo("".join(texts) + detokenizer.flush(), tuple(offsets))

    def _choice(self, pieces: list[Piece]) -> Json:
        """Returns the choice for the next pieces of one sequence."""
        index = pieces[0].index
        echo = self._echoes[index]
        text = "".join(piece.text for piece in pieces)
        if index not in self._begun:
            self._begun.add(index)
            text = echo.text + text
        logprobs = None if self._body.logprobs is None else self._logprobs(pieces, echo)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason(pieces[-1])}

    def _logprobs(self, pieces: list[Piece], echo: _Echo) -> Json:
        tokens_and_offsets = list(zip(pieces[0].prompt or (), echo.offsets))
        tokens_and_offsets += [(piece.token, len(echo.text) + piece.offset) for piece in pieces if piece.token]
        return {
            "tokens": [self._spelling(token.id) for token, _ in tokens_and_offsets],
            "token_logprobs": [finite(token.logprob) for token, _ in tokens_and_offsets],
            "top_logprobs": [self._top_logprobs(token) for token, _ in tokens_and_offsets],
            "text_offset": [offset for _, offset in tokens_and_offsets],
        }

    def _top_logprobs(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        top: Json = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._spelling(id), finite(logprob))  # of two tokens with one spelling, the likelier stays
        return top

    def _spelling(self, token: int) -> str:
        """Returns a token's text. Parts of characters are spelled as bytes, as OpenAI does it."""
        content = self._model.token_bytes(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
