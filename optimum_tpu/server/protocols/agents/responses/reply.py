"""The reply of `/v1/responses`, whole or as events."""

import itertools
import time
import uuid

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.encoding import encode
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.agents.blocks import Change, Closed, Grown, Opened
from optimum_tpu.server.protocols.agents.exchange import AgentExchange
from optimum_tpu.server.protocols.agents.responses.body import ResponsesBody
from optimum_tpu.server.protocols.agents.responses.output import OutputItem, output_item
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece


class ResponsesExchange(AgentExchange):
    """A request to `/v1/responses`."""

    def __init__(self, body: ResponsesBody, model: ServedModel) -> None:
        model = model.named(body.model)
        super().__init__(model, body.to_conversation(), body.parameters(), body.response_format())
        self._tools = body.offered_tools
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            **body.echo(),
        }
        try:
            encode(self._head)
        except ValueError:  # Python reads NaN and Infinity
            raise InvalidInputError("a schema has a number that JSON cannot spell") from None
        self._items: list[OutputItem] = []  # one for each block
        self._sent_items = 0
        self._sequence_numbers = itertools.count()
        self._has_begun = False

    def reply(self, outputs: list[list[Piece]]) -> Json:
        (pieces,) = outputs
        for piece in pieces:
            for change in self._reader.read(piece):
                if isinstance(change, Opened):
                    self._items.append(output_item(change.block, len(self._items), self._tools))
        return self._final_response(pieces[-1])

    def events(self, piece: Piece) -> list[Json]:
        events = self._begin()
        for change in self._reader.read(piece):
            events += self._item_events(change)
        if piece.finish_reason:
            response = self._final_response(piece)
            events.append({"type": f"response.{response['status']}", "response": response})
        return self._numbered(events)

    def failure(self, error: ApiError) -> list[Json]:
        """Returns an `error` and a `response.failed`, since each client looks for one of the two."""
        fields = error.for_openai()
        response = self._response("failed", error={"code": "server_error", "message": fields["message"]})
        # The specification has the fields in the event itself, but the SDK raises only if they are under `error`.
        error_event = {**fields, "type": "error", "error": fields}
        return self._numbered([*self._begin(), error_event, {"type": "response.failed", "response": response}])

    def _begin(self) -> list[Json]:
        """Returns the events that open the stream, unless it is open."""
        if self._has_begun:
            return []
        self._has_begun = True
        response = self._response("in_progress")
        return [{"type": name, "response": response} for name in ("response.created", "response.in_progress")]

    def _item_events(self, change: Change) -> list[Json]:
        match change:
            case Opened(block):
                self._items.append(output_item(block, self._sent_items, self._tools))
                return self._items[-1].opening_events()
            case Grown(text=text):
                return self._items[-1].growing_events(text)
            case Closed():
                self._sent_items += self._items[-1].is_sent
                return self._items[-1].closing_events()

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._sequence_numbers)} for event in events]

    def _response(self, status: str, **fields: object) -> Json:
        empty: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None, "completed_at": None}
        return {**self._head, "status": status, **empty, **fields}

    def _final_response(self, last: Piece) -> Json:
        output = [self._items[block.index].finished() for block in self._reader.blocks]
        if last.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", output=output, usage=self._usage(), incomplete_details=details)
        return self._response("completed", output=output, usage=self._usage(), completed_at=int(time.time()))

    def _usage(self) -> Json:
        decoder = self._decoder
        input_tokens = len(decoder.request.prompt)
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": decoder.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": decoder.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": decoder.reasoning_tokens},
            "total_tokens": input_tokens + decoder.generated_tokens,
        }
