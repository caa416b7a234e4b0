"""text-generation-inference's own protocol."""

from collections.abc import Iterator
from statistics import fmean

from optimum_tpu.engine.request import Sampling, Token
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.exchange import Job, Json, Piece, finite
from optimum_tpu.server.protocols.base import GenerateBody, Parameters
from optimum_tpu.text.model import Model

_FINISH_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}


class GenerateExchange:
    """`at_root` asks for the manners of `POST /`: a reply in a list, which by default begins with the prompt."""

    def __init__(self, body: GenerateBody, model: Model, at_root: bool = False) -> None:
        self._model, self._at_root = model, at_root
        self._parameters = given = body.parameters
        _check(body, model)
        full_text = at_root if given.return_full_text is None else given.return_full_text
        self._opening = body.inputs if full_text else ""
        self._details = given.details or given.decoder_input_details
        self._streamed: list[str] = []
        self.characters = len(body.inputs)

        prompt = _truncated(model.tokenizer.encode(body.inputs), given)
        source = given.grammar.source() if given.grammar else None
        grammar = None if source is None else model.grammars.text(source)
        requests = [
            model.request(
                prompt,
                given.max_new_tokens,
                sampling=_sampling(given),  # each draws its own seed, which repeats it when sent back
                logprobs=given.top_n_tokens if self._details or body.stream or given.best_of > 1 else None,
                prompt_logprobs=given.decoder_input_details,
                constraint=grammar and grammar.copy(),
            )
            for _ in range(given.best_of)
        ]
        self.jobs = [Job(request, model.tokenizer.decode, given.stop, keep_stop=True) for request in requests]

    def reply(self, outputs: list[list[Piece]]) -> Json | list[Json]:
        best, *others = sorted(outputs, key=lambda pieces: -fmean(_generated(x).logprob or 0 for x in pieces))
        reply: Json = {"generated_text": self._text(best)}
        if self._details:
            reply["details"] = self._describe(best)
            if others:
                sequences = [{"generated_text": self._text(other), **self._describe(other)} for other in others]
                reply["details"]["best_of_sequences"] = sequences
        return [reply] if self._at_root else reply

    def prediction(self, outputs: list[list[Piece]]) -> str:
        reply = self.reply(outputs)
        return (reply[0] if isinstance(reply, list) else reply)["generated_text"]

    def events(self, piece: Piece) -> Iterator[Json]:
        self._streamed.append(piece.text)
        count = len(self._streamed)
        event: Json = {"index": count, "token": self._token(piece), "generated_text": None, "details": None}
        if self._parameters.top_n_tokens:
            event["top_tokens"] = self._top_tokens(piece)
        if piece.ending:
            event["generated_text"] = self._opening + "".join(self._streamed)
            if self._details:
                event["details"] = {**self._summary(piece, count), "input_length": len(self.jobs[0].request.prompt)}
        yield event

    def _text(self, pieces: list[Piece]) -> str:
        return self._opening + "".join(piece.text for piece in pieces)

    def _summary(self, last: Piece, count: int) -> Json:
        sampling = self.jobs[last.index].request.sampling
        seed = sampling.seed if sampling.temperature else None
        return {"finish_reason": _FINISH_REASONS[last.ending or "length"], "generated_tokens": count, "seed": seed}

    def _describe(self, pieces: list[Piece]) -> Json:
        details = self._summary(pieces[-1], len(pieces))
        details["prefill"] = [
            {"id": token.id, "text": self._model.token_text(token.id), "logprob": finite(token.logprob)}
            for token in pieces[0].prompt or ()
        ]
        details["tokens"] = [self._token(piece) for piece in pieces]
        if self._parameters.top_n_tokens:
            details["top_tokens"] = [self._top_tokens(piece) for piece in pieces]
        return details

    def _token(self, piece: Piece) -> Json:
        return self._spell(_generated(piece).id, _generated(piece).logprob, piece.text)

    def _top_tokens(self, piece: Piece) -> list[Json]:
        return [self._spell(id, logprob, self._model.token_text(id)) for id, logprob in _generated(piece).top]

    def _spell(self, id: int, logprob: float | None, text: str) -> Json:
        special = self._model.special
        return {"id": id, "text": special.get(id, text), "logprob": finite(logprob), "special": id in special}


def tokenize(body: GenerateBody, model: Model) -> list[Json]:
    return _truncated(spell_out(body.inputs, model), body.parameters)


def spell_out(text: str, model: Model, add_special_tokens: bool = True) -> list[Json]:
    spans = model.spans(text, add_special_tokens)
    return [{"id": id, "text": text[start:stop], "start": start, "stop": stop} for id, start, stop in spans]


def _truncated(tokens: list, given: Parameters) -> list:
    return tokens[-given.truncate :] if given.truncate else tokens


def _generated(piece: Piece) -> Token:
    assert piece.token, "this protocol always asks for a token"
    return piece.token


def _sampling(given: Parameters) -> Sampling:
    narrowed = given.top_k or given.top_p != 1 or given.typical_p != 1
    temperature = 1.0 if given.temperature is None else given.temperature
    seed: Json = {} if given.seed is None else {"seed": given.seed}
    return Sampling(
        temperature=temperature if given.do_sample or narrowed or temperature != 1 else 0.0,
        top_k=given.top_k,
        top_p=given.top_p,
        typical_p=given.typical_p,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        **seed,
    )


def _check(body: GenerateBody, model: Model) -> None:
    given, settings = body.parameters, model.settings
    settings.check("max_best_of", "`best_of`", given.best_of)
    settings.check("max_top_n_tokens", "`top_n_tokens`", given.top_n_tokens)
    settings.check("max_stop_sequences", "the number of `stop` strings", len(given.stop))
    if given.best_of > 1 and (body.stream or given.seed is not None or not _sampling(given).temperature):
        raise InvalidInputError("`best_of` above 1 needs sampling, and takes neither a `seed` nor streaming")
    if given.decoder_input_details and body.stream:
        raise InvalidInputError("`decoder_input_details` is not supported when streaming")
