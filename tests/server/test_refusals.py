"""What is refused is refused by name, with the same status whether or not it asks for a stream."""

from functools import reduce
from itertools import product

import pytest
from pydantic import ValidationError

from optimum_tpu.server.protocols.chat_body import ChatBody
from tests.server.harness import HELLO, MAX_TOTAL_TOKENS, parse_events
from tests.server.templates import CLOCK

DEEP = reduce(lambda schema, _: {"items": schema}, range(64), {})
PARAMETERS = [
    ({"top_k": 1.5}, "top_k"),
    ({"top_p": 1.1}, "top_p"),
    ({"temperature": -1}, "temperature"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"max_new_tokens": 0}, "max_new_tokens"),
    ({"max_new_tokens": MAX_TOTAL_TOKENS - 1}, "max_total_tokens"),
    ({"watermark": True}, "watermark"),
    ({"adapter_id": "a"}, "adapter_id"),
    ({"num_beams": 2}, "num_beams"),
    ({"best_of": 2}, "best_of"),
    ({"best_of": 2, "do_sample": True, "seed": 1}, "best_of"),
    ({"best_of": 3, "do_sample": True}, "--max-best-of"),
    ({"top_n_tokens": 6}, "--max-top-n-tokens"),
    ({"stop": ["a"] * 33}, "--max-stop-sequences"),
    ({"stop": ["a" * 257]}, "stop"),
    ({"grammar": {"type": "regex", "value": "("}}, "grammar"),
    ({"grammar": {"type": "regex", "value": "\ud800"}}, "grammar"),
    ({"grammar": {"type": "json"}}, "schema"),
    ({"grammar": {"type": "json", "value": "{"}}, "schema"),
    ({"grammar": {"type": "json", "value": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
    ({"grammar": {"type": "json", "value": {"type": "integer", "minimum": 2, "maximum": 1}}}, "grammar"),
    ({"grammar": {"type": "json", "value": DEEP}}, "64 deep"),
    ({"grammar": {"type": "json", "value": {"title": "a" * 100_000}}}, "100000 characters"),
]
COMPLETIONS = [
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": [5, 1.5]}, "prompt.1"),
    ({"prompt": [-1]}, "prompt has token id -1"),
    ({"prompt": [[5], [259]]}, "prompt has token id 259"),
    ({"prompt": [2**70], "echo": True}, "prompt has token id"),
    ({"prompt": "\ud800"}, "prompt"),
    ({"prompt": ["a"] * 65, "n": 2}, "--max-client-batch-size"),
    ({"logit_bias": {"259": 1}}, "logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logprobs": 21}, "logprobs"),
    ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ({"prompt": "a" * 100, "echo": True, "logprobs": 20, "n": 126}, "at most 250000"),
    ({"logit_bias": dict.fromkeys(range(2344), 1), "n": 128}, "at most 300000"),
    ({"stop_token_ids": [259]}, "stop_token_ids"),
    ({"stop_token_ids": [5] * 1025}, "stop_token_ids"),
    ({"response_format": {"type": "text", "schema": {}}}, "`schema`"),
    ({"response_format": {"type": "json_object", "schema": {}, "value": {}}}, "`schema`"),
    ({"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos"),
    ({"suffix": "a"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"min_tokens": 1, "response_format": {"type": "json_object"}}, "min_tokens"),
]
CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": HELLO * 2049}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": 1}}]}]}, "arguments"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "args": {}}}]}]}, "args"),
    ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "audio"),
    ({"messages": [{"role": "user", "images": ["a"]}]}, "images"),
    ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 4097}] * 2}, "at most 8192"),
    ({"messages": [HELLO[0] | dict.fromkeys(map(str, range(63)), 0)]}, "at most 64 fields"),
    ({"modalities": ["text", "audio"]}, "modalities"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
    ({"n": 129}, "`n`"),
    ({"top_logprobs": 1}, "top_logprobs"),
    ({"reasoning_effort": "utmost"}, "reasoning_effort"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "`chat_template`"),
    ({"tools": [CLOCK] * 129}, "tools"),
    ({"tools": [CLOCK], "tool_choice": "other"}, "tool_choice"),
    ({"tool_choice": "required"}, "tool_choice"),
]
CASES = [
    ("/generate", {"inputs": ""}, "inputs"),
    *(("/generate", {"inputs": "Hi", "parameters": given}, name) for given, name in PARAMETERS),
    *(("/v1/completions", {"prompt": "Hi"} | given, name) for given, name in COMPLETIONS),
    *(("/v1/chat/completions", {"messages": HELLO} | given, name) for given, name in CHATS),
]


def test_bad_requests_are_refused_by_name_while_a_good_stream_goes_on(serve, steps):
    client = serve(max_input_tokens=300)
    good = {"inputs": "Hi", "parameters": {"max_new_tokens": 8}}
    with client.send("/generate_stream", **good) as connection:
        steps.allow(3)
        stream = connection.getresponse()
        text = stream.readline()
        for path, body, name in CASES:
            for streamed in (False, True):
                response = client.post(path, stream=streamed, **body)
                assert response.status_code == 422, (name, response.text)
                error = response.json()["error"]
                assert name in (error if path == "/generate" else error["message"])
        steps.allow()
        events = parse_events((text + stream.read()).decode())
    assert events[-1]["generated_text"] == client.json("/generate", **good)["generated_text"]
    metrics = client.metrics()
    failures = sum(value for name, value in metrics.items() if name.startswith("tgi_request_failure"))
    assert (failures, metrics["tgi_request_success"]) == (2 * len(CASES), 2)
    assert metrics["tgi_request_count"] == failures + 2


def test_a_prompt_past_a_limit_has_the_status_and_code_that_openais_clients_look_for(serve):
    client = serve(max_input_tokens=300)
    for length, max_tokens, name in ((301, 1, "--max-input-tokens"), (200, MAX_TOTAL_TOKENS, "max_total_tokens")):
        prompts = {"/v1/completions": {"prompt": "a" * length}}
        prompts["/v1/chat/completions"] = {"messages": [{"role": "user", "content": "a" * length}]}
        for (path, prompt), streamed in product(prompts.items(), (False, True)):
            response = client.post(path, max_tokens=max_tokens, stream=streamed, **prompt)
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
            assert name in error["message"]


def test_errors_have_each_protocols_shape(client):
    assert client.post("/generate_stream", inputs="Hi", parameters={"decoder_input_details": True}).json() == {
        "error": "Input validation error: `decoder_input_details` is not supported when streaming",
        "error_type": "validation",
    }
    message = "Input validation error: `colour`: no such parameter"
    assert client.post("/v1/completions", prompt="Hi", colour=1).json() == {
        "error": {"message": message, "type": "invalid_request_error", "param": "colour", "code": "validation"}
    }
    assert client.get("/nowhere").json()["error_type"] == "not_found"
    assert client.get("/generate").status_code == 405


def test_a_flood_of_faults_is_refused_at_the_first(client):
    keys = {f"k{number}": 0 for number in range(20_000)}
    floods = {
        "k0": keys,
        "stream_options.k0": {"stream_options": keys},
        "tools.0.function.k0": {"tools": [{"function": {"name": "f", **keys}}]},
        "logit_bias.k0": {"logit_bias": keys},
        "messages": {"messages": [{"role": "assistant", "tool_calls": [0] * 100_000}]},
        "messages.0": {"messages": [HELLO[0] | keys]},
        "messages.0.tool_calls.0": {"messages": [{"role": "assistant", "tool_calls": [0] * 8192}]},
        "messages.0.content.0": {"messages": [{"role": "user", "content": [0] * 8192}]},
        **{f"{name}.0": {name: [0.5] * 1000} for name in ("messages", "stop", "stop_token_ids", "modalities")},
    }
    for parameter, flood in floods.items():
        body = {"messages": HELLO} | flood
        with pytest.raises(ValidationError) as faults:
            ChatBody.model_validate(body)
        assert faults.value.error_count() <= 256, parameter  # each one costs time and memory
        response = client.post("/v1/chat/completions", **body)
        assert (response.status_code, response.json()["error"]["param"]) == (422, parameter)


def test_a_body_that_is_not_strict_json_is_refused(client):
    infinite = b'{"inputs": "a", "parameters": {"temperature": Infinity}}'
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, infinite):
        response = client.request("POST", "/generate", {"content-type": "application/json"}, data=body)
        assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    response = client.request("POST", "/generate", {"content-type": "text/plain"}, data=b'{"inputs": "a"}')
    assert "application/json" in response.json()["error"]


def test_a_body_over_the_limit_is_refused_with_or_without_a_length(serve):
    client, headers = serve(payload_limit=100), {"content-type": "application/json"}
    for size, status in ((100, 200), (101, 413)):
        body = b'{"inputs": "a"}'.ljust(size)
        for data in (body, iter([body[:50], body[50:]])):
            assert client.request("POST", "/tokenize", headers, data=data).status_code == status
