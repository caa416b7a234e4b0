"""Two front ends in processes of their own, on the engine in the tests' process, act as one server."""

import socket
import threading
from contextlib import ExitStack

import psutil
import pytest

from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.server.launch import in_background, make_server
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.grammar import GrammarCompiler
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from tests.models import byte_tokenizer
from tests.server.harness import PATIENCE, Client, wait_for
from tests.server.test_guards import check_that_requests_take_turns

pytestmark = pytest.mark.long
PLACES = 12
TRIES = 24  # of connections, which all go to the same front end once in eight million times
ENDLESS = {"prompt": "Hi", "max_tokens": 400, "min_tokens": 400}
REGEX = {"type": "regex", "value": "[a-f]{4,12}"}


@pytest.fixture(scope="module")
def split(loaded):
    loaded.warm_up()  # or a compilation would count as a stall
    settings = Settings(port=0, http_processes=2, max_concurrent_requests=PLACES, stall_timeout=5)
    before = set(psutil.Process().children())
    with in_background(settings, TextModel(loaded, Tokenizer(byte_tokenizer())), "tiny") as url:
        client = Client(url)
        client.processes = set(psutil.Process().children()) - before
        yield client
    assert len(client.processes) == 2 and not any(process.is_running() for process in client.processes)


def is_idle(loaded):
    stats = loaded.engine.stats()
    return not (stats.running or stats.waiting or stats.used_pages)


def test_it_gives_the_replies_of_a_single_process(split, serve, loaded, monkeypatch):
    def replies(client):
        sampled = {"seed": 3, "temperature": 1.0, "max_tokens": 20}
        return [
            client.generate(max_new_tokens=20, decoder_input_details=True, top_n_tokens=2),
            client.events("/generate_stream", inputs="Hi", parameters={"max_new_tokens": 20, "stop": ["a"]}),
            client.complete(n=3, response_format=REGEX, **sampled),
            client.chat(logprobs=True, **sampled),
            client.post("/generate", inputs="Hi", parameters={"grammar": REGEX | {"value": "("}}).json(),
            client.get("/info").json() | {"max_concurrent_requests": None},
        ]

    replies(split)  # so that both find the same prefixes in the cache
    ours = replies(split)
    monkeypatch.setattr(loaded.engine, "on_step", None)  # the other server takes it over until this test ends
    assert ours == replies(serve())


def test_the_limit_and_the_metrics_count_the_whole_server(split, steps, loaded):
    before = split.metrics()
    with ExitStack() as stack:
        for _ in range(PLACES):
            stack.enter_context(split.send("/v1/completions", **ENDLESS))
        wait_for(lambda: (stats := loaded.engine.stats()).running + stats.waiting == PLACES)
        assert {split.post("/generate", inputs="Hi").status_code for _ in range(TRIES)} == {429}
    dropped = 'tgi_request_failure{err="dropped"}'
    wait_for(lambda: split.metrics().get(dropped, 0) - before.get(dropped, 0) == PLACES)
    steps.allow()
    wait_for(lambda: is_idle(loaded))
    assert steps.begun <= 2
    assert all(split.generate(max_new_tokens=1) for _ in range(TRIES))
    wait_for(lambda: split.metrics()["tgi_request_success"] - before["tgi_request_success"] == TRIES)
    assert {split.metrics()["tgi_request_count"] - before["tgi_request_count"] for _ in range(TRIES)} == {
        PLACES + 2 * TRIES
    }


def test_a_request_that_is_dropped_while_its_grammar_compiles_never_runs_on(split, loaded, steps, monkeypatch):
    compiling, finished = socket.socketpair()
    original = GrammarCompiler.compile

    def slow(compiler, definition):
        finished.send(b"!")
        finished.recv(1)
        return original(compiler, definition)

    monkeypatch.setattr(GrammarCompiler, "compile", slow)
    dropped = 'tgi_request_failure{err="dropped"}'
    before = split.metrics().get(dropped, 0)
    with compiling, finished:
        compiling.settimeout(PATIENCE)
        with split.send("/v1/completions", prompt="Hi", max_tokens=300, response_format=REGEX | {"value": "a{300}"}):
            compiling.recv(1)
        wait_for(lambda: split.metrics().get(dropped, 0) > before)
        compiling.send(b"!")
        wait_for(lambda: steps.begun or loaded.engine._thread is None)
        steps.allow()
        assert split.generate(max_new_tokens=1)
    wait_for(lambda: is_idle(loaded))
    assert steps.begun < 10


def test_every_front_end_learns_that_the_engine_fails_and_that_it_recovers(split, loaded, monkeypatch):
    class UnpicklableError(Exception):
        pass

    def fail(step):
        raise UnpicklableError("the device is lost")

    def health():
        return {split.get("/health").status_code for _ in range(TRIES)}

    with monkeypatch.context() as patch:
        patch.setattr(loaded.engine.executor, "forward", fail)
        response = split.post("/generate", inputs="Hi")
        assert response.status_code == 424 and "the device is lost" in response.json()["error"]
        wait_for(lambda: health() == {503})
    wait_for(lambda: health() == {200})


def test_a_stalled_engine_fails_the_requests_of_a_front_end(split, steps):
    assert "has been in one step" in split.post("/generate", inputs="Hi").json()["error"]
    steps.allow()
    wait_for(lambda: {split.get("/health").status_code for _ in range(TRIES)} == {200})


def test_requests_take_turns_whichever_front_end_they_reach(split, loaded, steps):
    check_that_requests_take_turns(split, loaded, steps)
    steps.allow()
    wait_for(lambda: is_idle(loaded))


def test_a_front_end_loads_no_runtime(split):
    assert not [x.path for process in split.processes for x in process.memory_maps() if "jaxlib" in x.path]


@pytest.mark.parametrize("http_processes", [0, 2])
def test_a_second_server_cannot_share_the_port(split, http_processes):
    with pytest.raises(InvalidInputError, match="cannot listen"):
        make_server(Settings(port=int(split.url.rpartition(":")[2]), http_processes=http_processes))


def test_a_tokenizer_that_cannot_be_copied_is_refused_with_the_way_out(loaded):
    tokenizer = byte_tokenizer()
    tokenizer.lock = threading.Lock()
    server = in_background(Settings(port=0, http_processes=1), TextModel(loaded, Tokenizer(tokenizer)))
    with pytest.raises(UnsupportedError, match="--http-processes 0"), server:
        pass
