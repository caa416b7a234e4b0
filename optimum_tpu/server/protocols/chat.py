"""The reply of OpenAI's `/v1/chat/completions`, whole or streamed."""

import json
from collections.abc import Sequence
from dataclasses import replace

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.encoding import BLANK, encode, template
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.chat_body import ChatBody
from optimum_tpu.server.protocols.openai import Envelope, finish_reason, token_ids
from optimum_tpu.server.protocols.prompt_scores import prompt_logprobs, score_prompts
from optimum_tpu.server.protocols.tgi import token_listing
from optimum_tpu.text.chat.deltas import CallArguments, CallStart, Delta
from optimum_tpu.text.chat.messages import call_entry, text_fields, whole_message
from optimum_tpu.text.chat.reply import prepare_chat
from optimum_tpu.text.logprobs import chat_logprobs
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece, ReplyDecoder


class _StreamedCalls:
    """The calls of one choice, as a stream sends them.

    The protocol cannot take a call back. A broken one just stops, with arguments that do not parse. So a call is sent
    only along with its first arguments: clients would take none for `{}`, and run it.
    """

    def __init__(self) -> None:
        self._index = -1  # of the last call that was sent
        self._unsent: CallStart | None = None

    def entries(self, deltas: Sequence[Delta]) -> list[Json]:
        """Reads the next deltas, and returns an entry of `tool_calls` for each call that they add to."""
        entries: list[Json] = []
        for delta in deltas:
            if isinstance(delta, CallStart):
                self._unsent = delta
            elif isinstance(delta, CallArguments) and delta.text:
                if self._unsent:
                    self._index += 1
                    entries.append({"index": self._index, **call_entry(self._unsent, arguments="")})
                    self._unsent = None
                elif not entries:
                    entries.append({"index": self._index, "function": {"arguments": ""}})
                entries[-1]["function"]["arguments"] += delta.text
        return entries


class ChatExchange:
    """A request to `/v1/chat/completions`."""

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        model = model.named(body.model)
        self._body = body
        self._model = model
        body.check(model.settings)
        if body.top_logprobs and not body.logprobs:
            raise InvalidInputError("`top_logprobs` needs `logprobs` to be true")
        parameters = replace(
            body.shared_parameters(),
            max_new_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        conversation = body.to_conversation()
        self._chat = prepare_chat(model, conversation, parameters, body.grammar_source(), body.n)
        self.decoders: list[ReplyDecoder] = list(self._chat.decoders)
        if body.prompt_logprobs is not None:
            score_prompts(self.decoders[:1], body.prompt_logprobs)
        self.prompt_characters = len(self._chat.prompt_text)

        self._may_call = bool(conversation.callable_tools)
        self._must_call = conversation.must_call
        self._begun: set[int] = set()  # the choices that have been sent their role
        self._calls = [_StreamedCalls() for _ in self.decoders]
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(body, model, self.decoders, id_prefix="chatcmpl", object_type=object_type)
        self._has_plain_chunks = not (body.logprobs or body.reports_each_token)
        plain_choice = {"delta": {BLANK: BLANK}, "index": BLANK, "logprobs": None, "finish_reason": None}
        self._plain_chunk = template(self._envelope.chunk(plain_choice))

    def reply(self, outputs: list[list[Piece]]) -> Json:
        choices = [{"message": whole_message(_deltas(pieces)), **self._choice(pieces)} for pieces in outputs]
        reply = self._envelope.reply(choices) | self._prompt_token_ids()
        if self._body.prompt_logprobs is not None:
            scored_prompt = outputs[0][0].prompt or ()
            reply["prompt_logprobs"] = prompt_logprobs(scored_prompt, self._body.prompt_logprobs, self._model)
        return reply

    def prediction(self, outputs: list[list[Piece]]) -> str:
        """Returns the reply as the one text that Vertex AI takes."""
        (pieces,) = outputs
        message = whole_message(_deltas(pieces))
        return json.dumps(message["tool_calls"]) if "tool_calls" in message else message["content"]

    def events(self, piece: Piece) -> list[str]:
        delta = text_fields(piece.deltas)
        if calls := self._calls[piece.index].entries(piece.deltas):
            delta["tool_calls"] = calls
        is_plain = self._has_plain_chunks and not piece.finish_reason  # the chunk would tell nothing but its delta
        if piece.index not in self._begun:
            if is_plain and not delta and self._may_call:  # the first chunk tells a call by its null content
                return []
            return self._first_events(piece, delta)
        if is_plain and len(delta) == 1:
            ((field, value),) = delta.items()
            return [self._plain_chunk % (encode(field), encode(value), piece.index)]
        if is_plain and not delta:
            return self._envelope.events(None, piece)
        return self._envelope.events({"delta": delta, **self._choice([piece])}, piece)

    def _first_events(self, piece: Piece, delta: Json) -> list[str]:
        """Returns the events that begin a choice, with its role. The very first chunk may hold the prompt's ids."""
        chunk_fields = {} if self._begun else self._prompt_token_ids()
        self._begun.add(piece.index)
        is_call = "tool_calls" in delta or self._must_call
        delta = {"role": "assistant", "content": None if is_call else "", **delta}
        return self._envelope.events({"delta": delta, **self._choice([piece])}, piece, **chunk_fields)

    def _prompt_token_ids(self) -> Json:
        """Returns the field `prompt_token_ids` if it was asked for, and otherwise no field."""
        return {"prompt_token_ids": list(self.decoders[0].request.prompt)} if self._body.return_token_ids else {}

    def _choice(self, pieces: list[Piece]) -> Json:
        """Returns a choice's fields beside its message."""
        index = pieces[0].index
        reason = finish_reason(pieces[-1])
        if reason == "stop" and self._chat.decoders[index].call_count:
            reason = "tool_calls"
        logprobs = self._logprobs(pieces) if self._body.logprobs else None
        choice: Json = {"index": index, "logprobs": logprobs, "finish_reason": reason}
        if self._body.return_token_ids:
            choice["token_ids"] = token_ids(pieces)
        return choice

    def _logprobs(self, pieces: list[Piece]) -> Json:
        """Returns an entry for each token. EOS has one only beside `token_ids`, so that the two line up."""
        if not self._body.return_token_ids:
            pieces = [piece for piece in pieces if piece.finish_reason != "eos"]
        tokens = [piece.token for piece in pieces if piece.token]
        return {"content": chat_logprobs(tokens, self._body.top_logprobs, self._model)}


def tokenize_chat(body: ChatBody, model: ServedModel) -> Json:
    """Returns the reply of `/chat_tokenize`."""
    prompt = model.render(body.to_conversation())
    tokens = token_listing(prompt, model.tokenizer, add_special_tokens=False)  # the template wrote them
    return {"tokenize_response": tokens, "templated_text": prompt}


def _deltas(pieces: list[Piece]) -> list[Delta]:
    return [delta for piece in pieces for delta in piece.deltas]
