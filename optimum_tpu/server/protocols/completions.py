"""OpenAI's `/v1/completions`."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Annotated

from optimum_tpu.engine.request import Token
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.encoding import BLANK, encode, template
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.base import (
    Count,
    OneOrMorePrompts,
    Positive,
    TopLogprobs,
    each_prompt,
    refused_if_set,
)
from optimum_tpu.server.protocols.openai import Envelope, OpenAIBody, finish_reason, token_ids
from optimum_tpu.server.protocols.prompt_scores import prompt_logprobs, score_prompts
from optimum_tpu.text.logprobs import completion_logprobs
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Detokenizer, Piece, ReplyDecoder


class CompletionBody(OpenAIBody):
    prompt: OneOrMorePrompts
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Positive = 1
    suffix: Annotated[str, refused_if_set("write the model's fill-in tokens in the prompt")] = ""


@dataclass
class _Prompt:
    """A prompt as the reply repeats it, in each of its choices."""

    text: str = ""  # with `echo`
    offsets: tuple[int, ...] = ()  # of its tokens in the text
    logprobs: Json | None = None  # of the same tokens, from when its first choice has scored them
    fields: Json = field(default_factory=dict)  # vLLM's
    waiting: list[Piece] = field(default_factory=list)  # a stream's pieces that came before `logprobs`


class CompletionExchange:
    """A request to `/v1/completions`. Its choices go prompt by prompt."""

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        model = model.named(body.model)
        self._body = body
        self._model = model
        prompts = each_prompt(body.prompt)
        body.check(model.settings, len(prompts))
        if body.best_of not in (1, body.n):
            raise InvalidInputError("`best_of` above `n` is not supported here: ask for `n` choices with `logprobs`")
        parameters = _generation_parameters(body, model)
        self.decoders: list[ReplyDecoder] = []
        for prompt in prompts:
            self.decoders += _choice_decoders(model, prompt, parameters, body.n)
        self._echoes_logprobs = body.echo and body.logprobs is not None
        if self._echoes_logprobs or body.prompt_logprobs is not None:
            echoed_top = body.logprobs if body.echo else None
            top = max(echoed_top or 0, body.prompt_logprobs or 0)
            score_prompts(self.decoders[:: body.n], top, copies=body.n)
        self._prompts = [self._echo(prompt) if body.echo else _Prompt() for prompt in prompts]
        self.prompt_characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))

        self._begun: set[int] = set()  # the choices that have been sent their prompt
        self._envelope = Envelope(body, model, self.decoders, id_prefix="cmpl", object_type="text_completion")
        self._has_plain_chunks = body.logprobs is None and not body.reports_each_token
        plain_choice = {"index": BLANK, "text": BLANK, "logprobs": None, "finish_reason": None}
        self._plain_chunk = template(self._envelope.chunk(plain_choice))

    def reply(self, outputs: list[list[Piece]]) -> Json:
        for pieces in outputs:
            self._take_scores(pieces[0])
        return self._envelope.reply([self._choice(pieces) for pieces in outputs])

    def events(self, piece: Piece) -> list[str]:
        if self._has_plain_chunks and piece.index in self._begun and not piece.finish_reason:
            return [self._plain_chunk % (piece.index, encode(piece.text))] if piece.text else []
        self._take_scores(piece)
        prompt = self._prompt_of(piece)
        prompt.waiting.append(piece)
        if self._echoes_logprobs and prompt.logprobs is None:
            return []
        ready = prompt.waiting
        prompt.waiting = []
        return [event for piece in ready for event in self._piece_events(piece)]

    def _piece_events(self, piece: Piece) -> list[str]:
        choice = self._choice([piece])
        has_news = choice["text"] or piece.finish_reason or not self._has_plain_chunks
        return self._envelope.events(choice if has_news else None, piece)

    def _prompt_of(self, piece: Piece) -> _Prompt:
        return self._prompts[piece.index // self._body.n]

    def _echo(self, prompt: str | list[int]) -> _Prompt:
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            spans = tokenizer.spans(prompt) if self._echoes_logprobs else []
            return _Prompt(prompt, tuple(span.start for span in spans))
        detokenizer = Detokenizer(partial(tokenizer.decode, skip_special_tokens=False))
        texts = [detokenizer.push(token) for token in prompt]
        offsets = accumulate(map(len, texts[:-1]), initial=0)
        return _Prompt("".join(texts) + detokenizer.flush(), tuple(offsets))

    def _take_scores(self, piece: Piece) -> None:
        """Keeps the prompt's logprobs for all of its choices, if this is the piece that brings them."""
        if piece.prompt is None:
            return
        prompt = self._prompt_of(piece)
        if self._echoes_logprobs:
            prompt.logprobs = self._logprobs(list(zip(piece.prompt, prompt.offsets)))
        if self._body.prompt_logprobs is not None:
            prompt.fields["prompt_logprobs"] = prompt_logprobs(piece.prompt, self._body.prompt_logprobs, self._model)

    def _choice(self, pieces: list[Piece]) -> Json:
        """Returns the choice for the next pieces of one sequence."""
        index = pieces[0].index
        prompt = self._prompt_of(pieces[0])
        text = "".join(piece.text for piece in pieces)
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason(pieces[-1])}
        if self._body.logprobs is not None:
            choice["logprobs"] = self._logprobs([(x.token, len(prompt.text) + x.offset) for x in pieces if x.token])
        if self._body.return_token_ids:
            choice["token_ids"] = token_ids(pieces)
        if index in self._begun:
            return choice
        self._begun.add(index)
        return self._after_prompt(choice, prompt)

    def _after_prompt(self, choice: Json, prompt: _Prompt) -> Json:
        """Returns the beginning of a choice with all that it repeats of its prompt."""
        choice = {**choice, "text": prompt.text + choice["text"], **prompt.fields}
        if prompt.logprobs:
            choice["logprobs"] = {name: column + choice["logprobs"][name] for name, column in prompt.logprobs.items()}
        if self._body.return_token_ids:
            choice["prompt_token_ids"] = list(self.decoders[choice["index"]].request.prompt)
        return choice

    def _logprobs(self, tokens_and_offsets: list[tuple[Token, int]]) -> Json:
        return completion_logprobs(tokens_and_offsets, self._body.logprobs, self._model)


def _generation_parameters(body: CompletionBody, model: ServedModel) -> GenerationParameters:
    source = body.grammar_source()
    return replace(
        body.shared_parameters(),
        max_new_tokens=body.max_tokens,
        grammar=None if source is None else model.grammars.for_text(source),
        logprobs=body.logprobs,
    )


def _choice_decoders(
    model: ServedModel, prompt: str | list[int], parameters: GenerationParameters, n: int
) -> list[ReplyDecoder]:
    """Returns a decoder, with its request, for each of the `n` choices of one prompt."""
    prompt_ids = model.encode(prompt)
    requests = [model.request(prompt_ids, replace(parameters, choice=choice)) for choice in range(n)]
    return [ReplyDecoder(request, model.tokenizer.decode, parameters.stop) for request in requests]
