"""OpenAI's `/v1/chat/completions`."""

import json
from collections.abc import Iterator

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Json, Piece, finite
from optimum_tpu.server.protocols.base import ChatBody
from optimum_tpu.server.protocols.openai import Envelope, check_limits, finish_reason, make_jobs
from optimum_tpu.server.protocols.tgi import spell_out
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.chat.formats import BARE, TAGGED, response_template
from optimum_tpu.text.chat.parser import Reader
from optimum_tpu.text.grammar import Grammar
from optimum_tpu.text.model import Model
from optimum_tpu.text.stream import Decode


class ChatExchange:
    def __init__(self, body: ChatBody, model: Model) -> None:
        self._body, self._model = body, model
        check_limits(body, model)
        if body.top_logprobs and not body.logprobs:
            raise InvalidInputError("`top_logprobs` needs `logprobs` to be true")
        chat = Conversation.of(body, model)
        grammar, template, prefix = _plan_reply(body, chat, model)
        prompt = model.tokenizer.encode(chat.prompt, add_special_tokens=False)  # the template wrote them
        max_tokens = body.max_completion_tokens or body.max_tokens
        logprobs = body.top_logprobs if body.logprobs else None
        self.jobs = make_jobs(body, model, prompt, max_tokens, grammar, _decoder(model, template), logprobs=logprobs)
        self.characters = len(chat.prompt)
        self._readers = [
            Reader(template, prefix, chat.tools, body.parallel_tool_calls) if template else None for _ in self.jobs
        ]
        self._begun: set[int] = set()
        self._envelope = Envelope(body, model, self.jobs, "chatcmpl", "chat.completion", "chat.completion.chunk")

    def reply(self, outputs: list[list[Piece]]) -> Json:
        choices = [{"message": self._message(pieces), **self._choice(pieces)} for pieces in outputs]
        return self._envelope.reply(choices, outputs)

    def prediction(self, outputs: list[list[Piece]]) -> str:
        message = self._message(outputs[0])
        return json.dumps(message["tool_calls"]) if "tool_calls" in message else message["content"]

    def events(self, piece: Piece) -> Iterator[Json | str]:
        delta = self._delta([piece])
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            delta = {"role": "assistant", "content": "", **delta}
        choice = {"delta": delta, **self._choice([piece])}
        return self._envelope.events([choice] if delta or choice["logprobs"] or piece.ending else [], piece)

    def _delta(self, pieces: list[Piece]) -> Json:
        if (reader := self._readers[pieces[0].index]) is None:
            return {"content": text} if (text := "".join(piece.text for piece in pieces)) else {}
        parts = [part for piece in pieces for part in reader.push(piece.text)]
        if ending := pieces[-1].ending:
            parts += reader.finish(cut_short=ending == "length")
        delta: Json = {}
        for part in parts:
            for field, value in part.items():
                delta[field] = delta[field] + value if field in delta else value
        return delta

    def _message(self, pieces: list[Piece]) -> Json:
        delta = self._delta(pieces)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if "tool_calls" in delta else "", **delta}

    def _choice(self, pieces: list[Piece]) -> Json:
        """The pieces must have been read, since a call changes the reason."""
        index, reason, logprobs = pieces[0].index, finish_reason(pieces[-1]), None
        if reason == "stop" and (reader := self._readers[index]) and reader.calls:
            reason = "tool_calls"
        if self._body.logprobs:
            tokens = [piece.token for piece in pieces if piece.token and piece.ending != "eos"]
            content = [
                {**self._spell(token.id, token.logprob), "top_logprobs": [self._spell(*top) for top in token.top]}
                for token in tokens
            ]
            logprobs = {"content": content}
        return {"index": index, "logprobs": logprobs, "finish_reason": reason}

    def _spell(self, id: int, logprob: float | None) -> Json:
        model = self._model
        return {"token": model.token_text(id), "logprob": finite(logprob), "bytes": list(model.token_bytes(id))}


def tokenize_chat(body: ChatBody, model: Model) -> Json:
    prompt = Conversation.of(body, model).prompt
    return {"tokenize_response": spell_out(prompt, model, add_special_tokens=False), "templated_text": prompt}


def _plan_reply(body: ChatBody, chat: Conversation, model: Model) -> tuple[Grammar | None, Json | None, str]:
    """What constrains the reply, the response template that reads it, and the text that the parser starts from."""
    dialect, thinking = model.dialect, model.dialect.thinking_after(chat.prompt)
    source = body.response_format.source() if body.response_format else None
    grammar, calls = None, dialect.calls if chat.tools else None
    if source is not None and chat.tools:
        message = '`response_format` and `tools` exclude each other, unless `tool_choice` is "none"'
        raise ApiError("tool_error", message, "response_format")
    if chat.must_call:
        schemas = {
            tool["function"]["name"]: {"type": "object", **tool["function"]["parameters"]} for tool in chat.tools
        }
        calls = TAGGED if calls is TAGGED else BARE
        several = body.parallel_tool_calls and body.tool_choice == "required"
        grammar = model.grammars.calls(schemas, calls is TAGGED, several, thinking)
    elif source is not None:
        grammar = model.grammars.text(source, thinking)
    elif dialect.own_template and (not chat.tools or "tool_calls" in dialect.own_template["fields"]):
        return None, dialect.own_template, chat.prompt
    template = response_template(thinking, calls) if thinking or calls else None
    return grammar, template, thinking.opening if thinking and thinking.begun else ""


def _decoder(model: Model, template: Json | None) -> Decode:
    """Skips special tokens, except those that the response template looks for."""
    if template is None:
        return model.tokenizer.decode
    delimiters = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
    skipped = {id for id, text in model.special.items() if text not in delimiters}
    return lambda ids: model.tokenizer.decode([id for id in ids if id not in skipped], skip_special_tokens=False)
