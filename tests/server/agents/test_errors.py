"""What the two protocols refuse, and the shape that each protocol gives an error."""

import json
from functools import reduce

import pytest
from pydantic import ValidationError

from optimum_tpu.server.protocols.agents.fields import MAX_PARTS, TextPart
from optimum_tpu.server.protocols.agents.messages.body import MessagesBody
from optimum_tpu.server.protocols.agents.responses.body import ResponsesBody
from tests.models import byte_tokenizer
from tests.server.agents.script import CITY, TEMPLATE
from tests.server.agents.wire import MESSAGE_ERROR, RESPONSE_EVENT, checked, typed_events
from tests.server.harness import HELLO, MAX_TOTAL_TOKENS

GOOD = {"/v1/responses": {"input": "Hi"}, "/v1/messages": {"messages": HELLO, "max_tokens": 4}}
FUNCTION = {"type": "function", "name": "f"}
TEXT = {"type": "text", "text": ""}
DEEP = reduce(lambda schema, _: {"items": schema}, range(400), {})


def user(*content):
    return [{"role": "user", "content": list(content)}]


def namespace(size):
    return {"type": "namespace", "name": "n", "tools": [FUNCTION | {"name": f"f{i}"} for i in range(size)]}


RESPONSES = [
    ({"previous_response_id": "resp_1"}, "`previous_response_id`"),
    ({"conversation": "conv_1"}, "`conversation`"),
    ({"background": True}, "`background`"),
    ({"truncation": "auto"}, "`truncation`"),
    ({"include": ["message.output_text.logprobs"]}, "`include.0`"),
    ({"moderation": {}}, "`moderation`"),
    ({"temperature": -1}, "temperature"),
    ({"tools": [FUNCTION, {"type": "web_search"}]}, "`tools.1`: the type 'web_search'"),
    ({"tools": [{"type": ["function"]}]}, "`tools.0`"),
    ({"tools": [{"type": "\ud800"}]}, "`tools.0`"),
    ({"tools": [FUNCTION | {"parameters": DEEP}]}, "deep"),
    ({"text": {"format": {"type": "json_schema", "schema": DEEP}}}, "deep"),
    ({"tools": [FUNCTION, FUNCTION]}, "named `f`"),
    ({"tools": [FUNCTION, namespace(128)]}, "128 tools"),
    ({"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
    ({"tool_choice": {"type": "allowed_tools"}}, "'allowed_tools'"),
    ({"text": {"format": {"type": "json_schema"}}}, "`text.format.schema`"),
    ({"input": []}, "1 to 2048 messages"),
    ({"input": "\ud800"}, "Unicode"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "'item_reference'"),
    ({"input": user({"type": "input_image"})}, "`input.0.content.0`: the type 'input_image'"),
    ({"input": [{"type": "function_call_output", "call_id": "lost", "output": ""}]}, "`lost`"),
]
MESSAGES = [
    ({"max_tokens": None}, "`max_tokens`"),
    ({"messages": []}, "`messages`"),
    ({"messages": HELLO * 2049}, "`messages`"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "`messages.0.role`"),
    ({"messages": user({"type": "image"})}, "`messages.0.content.0`: the type 'image'"),
    ({"messages": user({"type": "thinking", "thinking": "a"})}, "no block of type thinking"),
    ({"messages": user({"type": "tool_result", "tool_use_id": "lost"})}, "`lost`"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
    ({"tools": [{"name": "f", "input_schema": CITY}], "tool_choice": {"type": "tool"}}, "`tool_choice`"),
    ({"tools": [{"name": "f", "input_schema": CITY, "input_examples": [DEEP]}]}, "deep"),
    ({"mcp_servers": [{"type": "url"}]}, "`mcp_servers`"),
    ({"container": "a"}, "`container`"),
    ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
    ({"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {"value": 1}}]}}, "`keep`"),
    ({"stop_sequences": ["a"] * 33}, "--max-stop-sequences"),
]


@pytest.mark.parametrize("path, cases", [("/v1/responses", RESPONSES), ("/v1/messages", MESSAGES)])
def test_what_cannot_be_served_is_refused_by_name(client, path, cases):
    for fields, name in cases:
        for stream in (False, True):
            response = client.post(path, stream=stream, **GOOD[path] | fields)
            assert response.status_code == 400, (name, response.text)
            error = response.json()["error"]
            assert name in error["message"] and error["type"] == "invalid_request_error"
            if path == "/v1/messages":
                checked(MESSAGE_ERROR, response.json())


def test_a_schema_that_could_not_be_repeated_as_json_is_refused(client):
    body = json.dumps({"input": "Hi", "stream": True, "tools": [FUNCTION | {"parameters": {"default": float("nan")}}]})
    assert client.request("POST", "/v1/responses", {"content-type": "application/json"}, data=body).status_code == 400


MANY = 100_000
KEYS = {str(i): 0 for i in range(MANY)}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT] * (MAX_PARTS // 2)}


@pytest.mark.parametrize(
    "body_type, fields",
    [
        *((ResponsesBody, {name: [0] * MANY}) for name in ("input", "tools", "include")),
        *((MessagesBody, {name: [0] * MANY}) for name in ("messages", "system", "tools", "stop_sequences")),
        (ResponsesBody, KEYS),
        (ResponsesBody, {"metadata": KEYS}),
        (ResponsesBody, {"tools": [FUNCTION | KEYS]}),
        (ResponsesBody, {"tools": [namespace(128)] * 128}),
        (ResponsesBody, {"input": user(*[TEXT] * 100) * 200}),
        (MessagesBody, KEYS),
        (MessagesBody, {"system": [TEXT] * MANY}),
        (MessagesBody, {"messages": user(RESULT, RESULT)}),
        (MessagesBody, {"context_management": {"edits": [0] * MANY}}),
    ],
)
def test_a_large_invalid_body_has_one_fault_and_its_parts_are_never_read(body_type, fields, monkeypatch):
    monkeypatch.setattr(TextPart, "model_validate", lambda _: pytest.fail("a part was read"))
    good = {} if body_type is ResponsesBody else GOOD["/v1/messages"]
    with pytest.raises(ValidationError) as refusal:
        body_type.model_validate(good | fields)
    assert refusal.value.error_count() == 1


@pytest.mark.parametrize("limits, length", [({}, MAX_TOTAL_TOKENS), ({}, 500_000), ({"max_input_tokens": 50}, 50)])
def test_a_prompt_past_the_context_gets_the_error_that_each_protocols_clients_look_for(serve, limits, length):
    client = serve(byte_tokenizer(TEMPLATE), **limits)
    text = "a" * length
    messages = [{"role": "user", "content": text}]
    bodies = {
        "responses": {"input": text},
        "completions": {"prompt": text + "a"},
        "chat/completions": {"messages": messages},
    }
    for route, body in bodies.items():
        response = client.post(f"/v1/{route}", **body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    response = client.post("/v1/messages", messages=messages, max_tokens=1)
    assert response.status_code == 400
    assert checked(MESSAGE_ERROR, response.json())["error"]["message"].startswith("prompt is too long")
    response = client.post("/generate", inputs=text + "a")
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")


def test_an_unknown_route_has_the_error_of_its_protocol(client):
    assert client.post("/v1/moderations").json()["error"]["code"] == "not_found"
    assert checked(MESSAGE_ERROR, client.post("/v1/messages/batches").json())["error"]["type"] == "not_found_error"
    assert client.post("/embed").json()["error_type"] == "not_found"


def test_the_key_may_come_as_x_api_key_and_health_answers_head_without_it(serve):
    client = serve(api_key="dummy")
    client.headers = {"x-api-key": "dummy"}
    client.json("/v1/messages", **GOOD["/v1/messages"])
    client.headers = {"x-api-key": "other"}
    response = client.post("/v1/messages", **GOOD["/v1/messages"])
    assert response.status_code == 401
    assert checked(MESSAGE_ERROR, response.json())["error"]["type"] == "authentication_error"
    assert {client.request("HEAD", path).status_code for path in ("/", "/ping", "/health")} == {200}


def test_a_stream_that_fails_ends_with_its_protocols_events(client, loaded, monkeypatch):
    def fail(chunks):
        raise RuntimeError("ZEBRA")

    monkeypatch.setattr(loaded.engine.executor, "forward", fail)
    (error,) = typed_events(client.post("/v1/messages", stream=True, **GOOD["/v1/messages"]).text)
    assert checked(MESSAGE_ERROR, error)["error"]["type"] == "api_error" and "ZEBRA" in error["error"]["message"]

    events = typed_events(client.post("/v1/responses", stream=True, **GOOD["/v1/responses"]).text)
    created, _, error, failed = events
    assert "ZEBRA" in error.pop("error")["message"]
    for event in events:
        checked(RESPONSE_EVENT, event)
    assert (created["type"], error["type"], failed["type"]) == ("response.created", "error", "response.failed")
    assert "ZEBRA" in failed["response"]["error"]["message"]


def test_the_schema_lists_the_routes(client):
    assert {*GOOD, "/v1/messages/count_tokens"} <= client.get("/openapi.json").json()["paths"].keys()
