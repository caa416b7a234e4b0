"""Requests to the two protocols, whose every reply and event must fit the types of its maker's SDK exactly."""

import json

import anthropic.types
import openai.types.responses
from pydantic import BaseModel, TypeAdapter

from tests.server.harness import HELLO, strict_json

RESPONSE = TypeAdapter(openai.types.responses.Response)
RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
MESSAGE = TypeAdapter(anthropic.types.Message)
MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
MESSAGE_ERROR = TypeAdapter(anthropic.types.ErrorResponse)
_NOT_IN_THE_SDK = {"store"}  # the specification's response has it


def checked(adapter, value):
    """Returns the value, which must have each field that the type requires and none that it does not know."""
    assert _unknown_fields(adapter.validate_python(value, strict=True)) <= _NOT_IN_THE_SDK
    return value


def _unknown_fields(value):
    if isinstance(value, BaseModel):
        return set(value.model_extra or ()) | _unknown_fields(list(vars(value).values()))
    return set().union(*map(_unknown_fields, value)) if isinstance(value, list) else set()


def typed_events(text):
    *frames, rest = text.split("\n\n")
    assert rest == ""
    events = []
    for frame in frames:
        name, data = frame.split("\n")
        events.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def _stream(client, path, adapter, body):
    response = client.post(path, **body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return [checked(adapter, event) for event in typed_events(response.text)]


def respond(client, **body):
    return checked(RESPONSE, client.json("/v1/responses", **{"input": "Hi"} | body | {"stream": False}))


def response_events(client, **body):
    events = _stream(client, "/v1/responses", RESPONSE_EVENT, {"input": "Hi"} | body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def streamed_items(events):
    """Returns the items of a stream, each of which must be what its own events add up to."""
    items = []
    for event in events[2:-1]:
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            added, text = event["item"], ""
            assert not _item_text(added)
        assert event["output_index"] == len(items)
        assert (event.get("item_id") or event["item"]["id"]) == added["id"]
        if kind.endswith(".delta"):
            text += event["delta"]
        elif kind == "output_item.done":
            assert _item_text(event["item"]) == text and event["item"].get("call_id") == added.get("call_id")
            items.append(event["item"])
        elif kind.endswith(".done"):
            assert _item_text(event.get("part", event)) == text
    return items


def _item_text(item):
    parts = item.get("content", [item])
    return "".join(part.get(field, "") for part in parts for field in ("text", "arguments", "input"))


def message(client, path="/v1/messages", **body):
    return checked(MESSAGE, client.json(path, **{"messages": HELLO, "max_tokens": 400} | body | {"stream": False}))


def message_events(client, path="/v1/messages", **body):
    return _stream(client, path, MESSAGE_EVENT, {"messages": HELLO, "max_tokens": 400} | body)


def streamed_message(events):
    """Returns the message that a stream adds up to. One block at most is open at a time."""
    start, *middle, end, stop = events
    assert [start["type"], end["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
    blocks = []
    for event in middle:
        assert event["index"] == len(blocks)
        if event["type"] == "content_block_start":
            block = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            (field,) = event["delta"].keys() - {"type"}
            block[field] = block.get(field, "") + event["delta"][field]
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks.append(block)
    return start["message"] | {"content": blocks, "usage": end["usage"]} | end["delta"]


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]
