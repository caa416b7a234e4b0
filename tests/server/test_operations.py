"""Keys, overload, clients that leave or stall, and an engine that does."""

import asyncio
import json
import logging
import threading

import pytest

from optimum_tpu.engine.limits import MAX_REPEATS
from optimum_tpu.server import inflight
from optimum_tpu.server.app import create_app
from optimum_tpu.server.engine_client import LocalEngineClient
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.model import ModelInfo, ServedModel
from optimum_tpu.server.service import Service
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.grammar import GrammarCompiler
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from tests.models import byte_tokenizer
from tests.server.harness import HELLO, PATIENCE, Client, parse_events, wait_for

ENDLESS = {"prompt": "Hi", "max_tokens": 400, "min_tokens": 400}


def test_the_key_guards_everything_but_health_and_metrics(serve):
    client = serve(api_key="sesame", predict_route="/predict", health_route="/well")
    paths = client.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path in paths for method in paths[path]}
    routes |= {("POST", "/predict"), ("GET", "/well"), ("GET", "/docs"), ("GET", "/v1/models/tiny")}
    public = {("GET", path) for path in ("/", "/health", "/ping", "/metrics", "/well")}
    for stranger in (Client(client.url), Client(client.url, "sesamé")):
        assert {route for route in routes if stranger.request(*route).status_code != 401} == public
    assert {client.request(*route).status_code for route in routes} == {200, 400, 422}


def test_cors_lets_in_the_named_origins_without_a_key(serve):
    client = Client(serve(api_key="sesame", cors_allow_origin=("https://a.example",)).url)
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, status in (("https://a.example", 200), ("https://b.example", 400)):
        assert client.request("OPTIONS", "/generate", {"origin": origin, **asked}).status_code == status


def test_until_the_model_is_ready_the_port_answers_503():
    with in_background(Settings(port=0)) as url:
        client = Client(url)
        for response in (client.get("/health"), client.get("/info"), client.post("/generate", inputs="Hi")):
            assert (response.status_code, response.json()["error_type"]) == (503, "healthcheck")
        assert client.get("/metrics").status_code == 200


def test_a_full_server_is_healthy_and_refuses_without_waiting_for_the_engine(serve, steps):
    client = serve(max_concurrent_requests=1)
    with client.send("/v1/completions", prompt="Hi", n=6, max_tokens=4) as connection:
        wait_for(lambda: steps.begun)
        for path in ("/generate", "/generate_stream", "/tokenize"):
            response = client.post(path, inputs="Hi")
            assert (response.status_code, response.json()["error_type"]) == (429, "overloaded")
        assert client.get("/health").status_code == 200
        names = ("tgi_batch_current_size", "tgi_queue_size", "tgi_batch_current_max_tokens")
        assert [client.metrics()[name] for name in names] == [4, 2, 24]
        steps.allow()
        assert connection.getresponse().status == 200
    assert client.generate(max_new_tokens=1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_slot_within_two_steps(serve, loaded, steps, stream):
    client = serve(api_key="sesame", max_concurrent_requests=1)
    with client.send("/v1/completions", stream=stream, **ENDLESS):
        steps.allow(4)
        wait_for(lambda: steps.begun == 5)
    wait_for(lambda: client.metrics().get('tgi_request_failure{err="dropped"}') == 1)
    steps.allow()
    wait_for(lambda: not loaded.engine.stats().used_pages)
    assert steps.begun <= 6
    assert client.generate(max_new_tokens=1)


def test_a_stop_string_ends_the_engines_work(client, loaded, say, steps):
    say("ab" * 100)
    with client.send("/v1/completions", prompt="Hi", max_tokens=200, stop="b") as connection:
        steps.allow(3)
        assert connection.getresponse().status == 200
    steps.allow()
    wait_for(lambda: not loaded.engine.stats().used_pages)
    assert steps.begun <= 4


def test_a_client_that_stops_reading_holds_up_nobody_and_is_cut_off(loaded, steps, monkeypatch):
    """It calls the application as uvicorn does, since a socket would first take megabytes."""
    monkeypatch.setattr(inflight, "BACKLOG", 3 * MAX_REPEATS)
    service = Service(Settings(), LocalEngineClient(), threading.Semaphore(2))
    service.engine_client.open(loaded.engine)
    service.open(ServedModel(ModelInfo.of(TextModel(loaded, Tokenizer(byte_tokenizer())), "tiny"), service.settings))

    async def post(body, reading):
        messages, sent = asyncio.Queue(), []
        messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            if sent:
                steps.allow()
                await reading.wait()
            sent.append(message.get("body", b""))

        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        await create_app(service)(scope | {"headers": [(b"content-type", b"application/json")]}, messages.get, send)
        return parse_events(b"".join(sent).decode())

    async def main():
        stalled, reading = asyncio.Event(), asyncio.Event()
        reading.set()
        steps.allow(2)
        slow = asyncio.create_task(post({**ENDLESS, "stream": True, "logprobs": 0}, stalled))
        await asyncio.to_thread(wait_for, lambda: steps.begun > 3)
        other = await post({**ENDLESS, "stream": True, "max_tokens": 40}, reading)
        assert other[-1] == "[DONE]" and not slow.done()
        await asyncio.to_thread(wait_for, lambda: not loaded.engine.stats().running)
        stalled.set()
        return await slow

    *tokens, last = asyncio.run(main())
    assert len(tokens) == 1 and last["error"]["code"] == "incomplete_generation"  # the backlog was dropped


def test_a_stalled_engine_turns_health_to_503_and_fails_its_requests(serve, steps):
    client = serve(stall_timeout=1)
    with client.send("/generate", inputs="Hi") as whole, client.send("/generate_stream", inputs="Hi") as stream:
        for connection in (whole, stream):  # one that arrives after the timeout is refused instead
            response = connection.getresponse()
            assert "has been in one step" in response.read().decode()
    assert client.get("/health").status_code == client.post("/generate", inputs="Hi").status_code == 503
    steps.allow()
    wait_for(lambda: client.get("/health").status_code == 200)


def test_a_failing_engine_is_unhealthy_until_it_recovers_by_itself(client, loaded, monkeypatch):
    expected = client.generate(max_new_tokens=3)

    def fail(chunks):
        raise RuntimeError("the device is lost")

    with monkeypatch.context() as patch:
        patch.setattr(loaded.engine.executor, "forward", fail)
        response = client.post("/generate", inputs="Hi")
        assert (response.status_code, response.json()["error_type"]) == (424, "generation")
        (event,) = client.events("/generate_stream", inputs="Hi")
        assert event == response.json() and "the device is lost" in event["error"]
        assert client.get("/health").status_code == 503
    wait_for(lambda: client.get("/health").status_code == 200)
    assert client.generate(max_new_tokens=3) == expected


@pytest.mark.parametrize(
    ("owner", "name"), [(Tokenizer, "encode"), (Tokenizer, "render_chat"), (GrammarCompiler, "compile")]
)
def test_slow_preparation_does_not_hold_the_event_loop(client, monkeypatch, owner, name):
    entered, released, original = threading.Event(), threading.Event(), getattr(owner, name)

    def slow(*arguments, **options):
        entered.set()
        released.wait(2 * PATIENCE)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, slow)
    body = {"messages": HELLO, "max_tokens": 1, "response_format": {"type": "json_object"}}
    with client.send("/v1/chat/completions", **body) as connection:
        assert entered.wait(PATIENCE)
        assert client.get("/health").status_code == 200
        released.set()
        assert connection.getresponse().status == 200


def test_prompts_and_keys_are_not_logged(serve, caplog, capfd):
    caplog.set_level(logging.DEBUG, "optimum_tpu")
    caplog.set_level(logging.INFO, "uvicorn")
    client = serve(api_key="secret-key")
    client.generate("secret prompt", max_new_tokens=1)
    client.post("/generate", inputs="a", parameters={"secret": 1})
    client.post("/generate", inputs="a", parameters={"grammar": {"type": "regex", "value": "secret("}})
    Client(client.url, "secret-guess").get("/info?key=secret")
    assert "Served 13 + 1 tokens" in caplog.text
    assert "secret" not in caplog.text + "".join(capfd.readouterr())
