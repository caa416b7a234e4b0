"""No client can hold up the others, or keep the server's memory, by what it sends or fails to send or read."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from optimum_tpu.engine.request import Request, Update
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server import bodies, inflight, listening, parsing
from optimum_tpu.server import model as served
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.settings import Settings
from optimum_tpu.text import lengths
from optimum_tpu.text.lengths import LengthGauge
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.stream import ReplyDecoder
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench.checkpoints import made_up_tokenizer
from optimum_tpu.tools.bench.disturbances import DISTURBANCES
from tests.models import byte_tokenizer
from tests.server.harness import HELLO, PATIENCE, Client, Process, parse_events, wait_for

JSON = {"content-type": "application/json"}
ENDLESS = {"prompt": "Hi", "max_tokens": 400, "min_tokens": 400}
MEGABYTE = "word " * 200_000
SPARE_MEMORY = 800_000_000  # bytes beyond what a server has when it is ready


def connect(client):
    return HTTPConnection(client.url.removeprefix("http://"), timeout=PATIENCE)


def stalled_upload(client, path="/generate"):
    """Sends all of a body but its last byte."""
    connection = connect(client)
    connection.request("POST", path, b'{"inputs": "a"', JSON | {"content-length": "15"})
    return closing(connection)


def stalled_reader(client):
    """Asks for a reply of several megabytes, and reads only its headers."""
    connection = connect(client)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", "/tokenize", json.dumps({"inputs": "a" * 200_000}), JSON)
    connection.response = connection.getresponse()
    assert connection.response.status == 200
    return closing(connection)


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    sizes, kind = [], type(byte_tokenizer())
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **rest: sizes.append(len(text)) or call(self, text, **rest)
    )
    return sizes


def test_the_key_is_taken_from_either_header(serve):
    client = Client(serve(api_key="sesame").url)
    for headers, status in (
        ({"x-api-key": "sesame"}, 200),
        ({"x-api-key": "sesame", "authorization": "Bearer other"}, 200),
        ({"x-api-key": "other", "authorization": "Bearer sesame"}, 200),
        ({"x-api-key": "other"}, 401),
        ({"x-api-key": ""}, 401),
        ({"authorization": "Basic sesame"}, 401),
    ):
        assert client.get("/info", headers=headers).status_code == status, headers


def test_a_browser_can_read_every_x_header(serve):
    client = serve(cors_allow_origin=("https://a.example",))
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
    headers = client.request("POST", "/generate", {"origin": "https://a.example"}, json=body).headers
    assert set(headers["access-control-expose-headers"].split(", ")) == {x for x in headers if x.startswith("x-")}


def test_a_backlog_is_written_a_little_at_a_time():
    class EngineClient:
        def submit(self, requests, listener):
            self.listener = listener
            return requests

        def cancel(self, handles):
            pass

    async def read():
        engine, decoder = EngineClient(), ReplyDecoder(Request([1], 1000), lambda tokens: "a" * len(tokens))
        request, events = inflight.InflightRequest([decoder], engine, 0, lambda _: None), []
        engine.listener(Update(0, [1] * 1000, finish="length"))
        async for pieces in request.stream():
            events.append(len(pieces))
            asyncio.get_running_loop().call_soon(events.append, "another stream's turn")
        return events

    events = asyncio.run(read())
    assert sum(events[::2]) == 1000 and max(events[::2]) <= 32 and set(events[1::2]) == {"another stream's turn"}


def test_the_connection_of_a_client_that_stops_reading_is_closed(serve, monkeypatch):
    lost, original = threading.Event(), listening.Connection.connection_lost
    monkeypatch.setattr(listening.Connection, "connection_lost", lambda *given: (original(*given), lost.set()))
    with stalled_reader(serve(client_timeout=1)) as connection:
        assert lost.wait(PATIENCE)
        received = 0
        with suppress(ConnectionError):
            received = sum(map(len, iter(connection.response.read1, b"")))
        assert received < int(connection.response.headers["content-length"])


@pytest.mark.parametrize("http_processes", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_request_that_outlasts_the_grace_period_gets_its_protocols_error(loaded, steps, http_processes):
    options = Settings(port=0, http_processes=http_processes, graceful_termination_timeout=1)
    with ExitStack() as stack:
        with in_background(options, TextModel(loaded, Tokenizer(byte_tokenizer()))) as url:
            client = Client(url)
            upload = stack.enter_context(stalled_upload(client, "/v1/completions"))
            whole = stack.enter_context(client.send("/generate", inputs="Hi"))
            stream = stack.enter_context(client.send("/v1/completions", stream=True, **ENDLESS))
            wait_for(lambda: (stats := loaded.engine.stats()).running + stats.waiting == 2)
        assert json.load(whole.getresponse())["error_type"] == "incomplete_generation"
        (event,) = parse_events(stream.getresponse().read().decode())
        assert event == json.load(upload.getresponse()) and "shutting down" in event["error"]["message"]


def test_a_body_must_arrive_in_time(serve):
    with stalled_upload(serve(client_timeout=1)) as connection:
        response = connection.getresponse()
        assert (response.status, response.will_close) == (408, True)
        assert "--client-timeout" in json.load(response)["error"]


def test_stalled_uploads_are_bounded_in_number_and_lock_nobody_out(serve):
    client = serve(max_concurrent_requests=2)
    with ExitStack() as stack:
        uploads = []
        for _ in range(5):
            uploads.append(stack.enter_context(stalled_upload(client, "/tokenize")))
            assert client.get("/health").status_code == 200  # by now the server has seen that upload
        assert [upload.getresponse().status for upload in uploads[:3]] == [429] * 3
        assert client.generate(max_new_tokens=1)
        uploads[-1].send(b"}")
        assert uploads[-1].getresponse().status == 200


@pytest.mark.parametrize("sent", [b"", b"POST /generate HTTP/1.1\r\nhost: "], ids=["nothing", "half its headers"])
def test_a_connection_that_never_asks_is_closed(serve, monkeypatch, sent):
    monkeypatch.setattr(listening, "_KEEP_ALIVE_SECONDS", 0.2)
    with closing(connect(serve())) as connection:
        connection.send(sent)
        assert connection.sock.recv(1) == b""


def test_a_body_of_too_many_parts_is_refused_unparsed_on_every_route(client, monkeypatch):
    paths = [path for path, methods in client.get("/openapi.json").json()["paths"].items() if "post" in methods]
    too_many = [
        {"messages": [{"role": "assistant", "tool_calls": [0] * 990_000}]},
        {f"{key:x}": 0 for key in range(200_000)},
        {"metadata": [[]] * 400_000},
    ]
    monkeypatch.setattr(parsing, "json", None)
    for body in [json.dumps(body, separators=(",", ":")) for body in too_many]:
        for path in paths:
            response = client.request("POST", path, JSON, data=body)
            assert response.status_code in (400, 422) and "can have at most" in response.text, path


texts = st.text('a,[{"\\', max_size=6)
values = st.recursive(st.integers(0, 9) | texts, lambda x: st.lists(x) | st.dictionaries(texts, x), max_leaves=20)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(values)
def test_punctuation_inside_strings_is_not_counted_as_parts(value):
    def parts(value):
        if isinstance(value, dict):
            return 1 + len(value) + sum(map(parts, value.values()))
        return 1 + sum(map(parts, value)) if isinstance(value, list) else isinstance(value, str)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "MAX_STRINGS_LISTS_AND_OBJECTS", parts(value))
        assert parsing.parse_json(json.dumps(value)) == value
        patch.setattr(parsing, "MAX_STRINGS_LISTS_AND_OBJECTS", parts(value) - 1)
        with pytest.raises(InvalidInputError, match="at most"):
            parsing.parse_json(json.dumps(value))


def test_the_limits_on_parts_grow_with_the_payload_limit():
    assert len(parsing.parse_json(json.dumps([""] * 150_000), payload_limit=4_000_000)) == 150_000


def test_large_bodies_hold_up_no_small_request_and_are_dropped_once_their_clients_leave(serve, monkeypatch):
    parsed, released = [], threading.Event()

    def slow(text, limit):
        if len(text) > len(MEGABYTE):
            parsed.append(text)
            released.wait(2 * PATIENCE)
        return json.loads(text)

    monkeypatch.setattr(bodies, "parse_json", slow)
    client = serve(max_concurrent_requests=5, validation_workers=2)
    with ExitStack() as stack:
        stack.callback(released.set)
        with ExitStack() as clients:
            for _ in range(4):
                clients.enter_context(client.send("/generate", inputs=MEGABYTE))
            wait_for(lambda: parsed)
            assert client.generate(max_new_tokens=1)
            for _ in range(2):
                clients.enter_context(client.send("/generate", inputs=MEGABYTE))
            wait_for(lambda: client.metrics().get('tgi_request_failure{err="overloaded"}') == 1)  # five may wait
        wait_for(lambda: client.post("/tokenize", inputs="Hi").status_code == 200)
        assert client.get("/health").status_code == 200
    assert client.post("/generate", inputs=MEGABYTE[:200_000]).status_code == 422  # behind whatever was still queued
    assert len(parsed) == 1


def test_a_prompt_that_is_far_too_long_is_refused_before_it_is_tokenized_whole(client, tokenized):
    messages = [{"role": "user", "content": MEGABYTE}]
    for path, body, status in (
        ("/generate", {"inputs": MEGABYTE}, 422),
        ("/vertex", {"instances": [{"inputs": MEGABYTE}]}, 422),
        ("/v1/completions", {"prompt": MEGABYTE, "echo": True, "logprobs": 1}, 400),
        ("/v1/chat/completions", {"messages": messages}, 400),
        ("/v1/responses", {"input": MEGABYTE}, 400),
        ("/v1/messages", {"messages": messages, "max_tokens": 1}, 400),
    ):
        tokenized.clear()
        response = client.post(path, **body)
        assert response.status_code == status and "more than 512 tokens" in response.text, path
        assert 0 < sum(tokenized) < 20_000


def test_the_routes_that_only_count_go_beyond_the_context_but_not_without_end(client, tokenized, monkeypatch):
    monkeypatch.setattr(served, "MAX_COUNTED_TOKENS", 20_000)
    for text, is_counted in ((MEGABYTE[:19_000], True), (MEGABYTE, False)):
        chat = {"messages": [{"role": "user", "content": text}]}
        for path, body in (
            ("/tokenize", {"inputs": text}),
            ("/chat_tokenize", chat),
            ("/v1/messages/count_tokens", chat),
        ):
            response = client.post(path, **body)
            assert response.ok if is_counted else "more than 20000 tokens" in response.text, path
    assert max(tokenized) < 20_000


def test_max_input_tokens_is_a_context_length_to_openais_clients(serve):
    client = serve(max_input_tokens=20)
    for text in ("a" * 21, MEGABYTE):
        error = client.post("/v1/completions", prompt=text).json()["error"]
        assert error["code"] == "context_length_exceeded" and "--max-input-tokens" in error["message"]
    assert client.generate("a" * 20_000, truncate=20, max_new_tokens=1)


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "with a token that swallows space"])
def merging_tokenizer(request):
    tokenizer = made_up_tokenizer(2000)
    tokenizer.add_tokens([AddedToken("<|a long special token|>", lstrip=request.param, rstrip=request.param)])
    return Tokenizer(tokenizer)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([" ab", " ", "é", "<|a long special token|>"]), st.integers(1, 1500)), max_size=5
    )
)
def test_a_prompt_that_fits_is_never_taken_for_too_long(merging_tokenizer, runs):
    text = "".join(part * count for part, count in runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lengths, "_PIECE_CHARACTERS", 500)
        assert not LengthGauge(merging_tokenizer).exceeds(text, len(merging_tokenizer.encode(text)), may_guess=False)


def test_a_long_prompt_that_fits_is_not_tokenized_twice(tokenized):
    assert not LengthGauge(Tokenizer(made_up_tokenizer(2000))).exceeds(" ab" * 200_000, 200_000, may_guess=True)
    assert 0 < sum(tokenized) < 20_000


def test_too_many_instances_are_refused_before_any_is_validated(serve):
    response = serve(max_client_batch_size=2).post("/vertex", instances=[0] * 3)
    assert response.status_code == 422 and "at most 2 (--max-client-batch-size)" in response.text


def check_that_requests_take_turns(client, loaded, steps):
    with client.send("/v1/completions", n=128, **ENDLESS):
        steps.allow(2)
        wait_for(lambda: steps.begun == 3)
        waiting = loaded.engine.stats().waiting
        with client.send("/v1/completions", prompt="Hi", max_tokens=1) as newcomer:
            wait_for(lambda: loaded.engine.stats().waiting > waiting)
            steps.allow(4)
            assert newcomer.getresponse().status == 200


def test_requests_take_turns(client, loaded, steps):
    check_that_requests_take_turns(client, loaded, steps)


@pytest.mark.long
def test_under_a_cap_on_memory_it_outlasts_every_disturbance_takes_what_agents_send_and_exits_promptly(
    tmp_path, chat_checkpoint, runtime
):
    flags = "--skip-warmup --http-processes 1 --max-total-tokens 1024 --max-batch-prefill-tokens 64"
    hours = "--client-timeout 10000 --graceful-termination-timeout 10000"
    with Process(tmp_path / "log", chat_checkpoint, runtime, *flags.split(), *hours.split()) as server:
        client = Client(server.url_after("Ready at"))
        (front_end,) = psutil.Process(server.popen.pid).children()
        cap = front_end.memory_info().data + SPARE_MEMORY
        front_end.rlimit(psutil.RLIMIT_DATA, (cap, cap))

        for disturbance in DISTURBANCES.values():
            disturbance.send(connect(client).port, disturbance.path, disturbance.encoded_body())
            assert client.get("/health").status_code == 200

        schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefgh"}}
        tools = [{"name": f"tool_{index}", "description": "word " * 50, "input_schema": schema} for index in range(128)]
        turns = [{"role": role, "content": 'a, "b" [c]\n' * 5} for role in ("user", "assistant")] * 1000
        agent = {"messages": [*turns, *HELLO], "tools": tools, "tool_choice": {"type": "any"}}
        assert client.json("/v1/messages/count_tokens", **agent)["input_tokens"] > 200_000
        error = client.post("/v1/completions", prompt=[100] * 200_000).json()["error"]
        assert "200000 tokens" in error["message"]  # only this model's context is too short for it
        assert client.generate(max_new_tokens=1)

        with stalled_reader(client):
            server.popen.terminate()
            assert server.popen.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
