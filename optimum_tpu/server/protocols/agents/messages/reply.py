"""The reply of `/v1/messages`, whole or as events, and that of `/v1/messages/count_tokens`."""

import json
import uuid

from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.agents.blocks import Block, Change, Closed, Grown, Opened
from optimum_tpu.server.protocols.agents.exchange import AgentExchange
from optimum_tpu.server.protocols.agents.messages.body import CountTokensBody, MessagesBody
from optimum_tpu.server.protocols.agents.messages.content import SIGNATURE
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece

# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesExchange(AgentExchange):
    """A request to `/v1/messages`."""

    def __init__(self, body: MessagesBody, model: ServedModel) -> None:
        model.settings.check("max_stop_sequences", "the number of `stop_sequences`", len(body.stop_sequences))
        model = model.named(body.model)
        super().__init__(model, body.to_conversation(), body.parameters(), body.response_format())
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model.name}
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._has_begun = False

    def reply(self, outputs: list[list[Piece]]) -> Json:
        (pieces,) = outputs
        for piece in pieces:
            self._reader.read(piece)
        content = [self._content(block) for block in self._reader.blocks]
        return {**self._head, "content": content, **self._stop(pieces[-1]), "usage": self._usage()}

    def events(self, piece: Piece) -> list[Json]:
        events = [] if self._has_begun else [self._start()]  # only now is it known how much of the prompt was cached
        self._has_begun = True
        for change in self._reader.read(piece):
            events += self._block_events(change)
        if piece.finish_reason:
            events.append({"type": "message_delta", "delta": self._stop(piece), "usage": self._usage()})
            events.append({"type": "message_stop"})
        return events

    def failure(self, error: ApiError) -> list[Json]:
        return [{"type": "error", "error": error.for_anthropic()}]

    def _start(self) -> Json:
        usage = {**self._input_usage(), "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return {"type": "message_start", "message": message}

    def _block_events(self, change: Change) -> list[Json]:
        block = change.block
        is_thinking = block.kind == "reasoning"
        match change:
            case Opened():
                return [{"type": "content_block_start", "index": block.index, "content_block": _empty_content(block)}]
            case Grown(text=text):
                return [] if is_thinking and self._omits_thinking else [_delta(block, *_DELTAS[block.kind], text)]
            case Closed():
                signed = [_delta(block, "signature_delta", "signature", self._signature(block))] if is_thinking else []
                return [*signed, {"type": "content_block_stop", "index": block.index}]

    def _content(self, block: Block) -> Json:
        empty = _empty_content(block)
        match block.kind:
            case "content":
                return empty | {"text": block.text}
            case "reasoning":
                thinking = "" if self._omits_thinking else block.text
                return empty | {"thinking": thinking, "signature": self._signature(block)}
            case "call":
                return empty | {"input": json.loads(block.text)}

    def _signature(self, block: Block) -> str:
        return SIGNATURE + block.text if self._omits_thinking else SIGNATURE

    def _stop(self, last: Piece) -> Json:
        """Returns why the reply ended."""
        decoder = self._decoder
        if last.finish_reason == "length":
            reason = "max_tokens" if decoder.generated_tokens >= self._max_tokens else "model_context_window_exceeded"
        elif decoder.call_count:
            reason = "tool_use"
        elif decoder.matched_stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": decoder.matched_stop}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _input_usage(self) -> Json:
        """Returns the prompt's tokens in three parts, which clients add up."""
        cached = self._decoder.cached_tokens
        return {
            "input_tokens": len(self._decoder.request.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        return {
            **self._input_usage(),
            "output_tokens": self._decoder.generated_tokens,
            "output_tokens_details": {"thinking_tokens": self._decoder.reasoning_tokens},
        }


def count_tokens(body: CountTokensBody, model: ServedModel) -> Json:
    """Returns the reply of `/v1/messages/count_tokens`."""
    return {"input_tokens": len(model.encode(body.to_conversation()))}


def _empty_content(block: Block) -> Json:
    match block.kind:
        case "content":
            return {"type": "text", "text": ""}
        case "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        case "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _delta(block: Block, delta_type: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, field: text}}
