"""The load generator, against this server."""

import socket
from dataclasses import replace

import pytest

from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench import guards
from optimum_tpu.tools.bench.clients import PROTOCOLS, Load, ServerError
from optimum_tpu.tools.bench.http import load_server
from optimum_tpu.tools.bench.request_sets import MODEL_CARD_SAMPLING
from optimum_tpu.tools.bench.serving import compare_with_engine
from tests.models import byte_tokenizer

LOAD = Load(clients=3, requests=5, prompt_words=3, new_tokens=6)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_counts_the_tokens_that_the_server_generated(serve, protocol, streamed, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    monkeypatch.setattr("optimum_tpu.tools.bench.http._CLIENTS_PER_PROCESS", 2)
    client = serve(api_key="sesame")
    throughput, *times = load_server(client.url, protocol, replace(LOAD, streamed=streamed), "sesame")
    metrics = client.metrics()
    assert metrics["tgi_request_success"] == 5
    assert throughput.details["tokens"] == metrics["tgi_request_generated_tokens_sum"]
    assert [list(result.details) for result in times] == [["p50", "p90", "p99"]] * (2 if streamed else 0)
    with pytest.raises(ServerError, match="401"):
        load_server(client.url, protocol, LOAD)


def test_a_streams_gaps_are_measured_beside_requests_that_really_reach_the_server(client, monkeypatch):
    monkeypatch.setattr(guards, "_STREAM", LOAD)
    (result,) = guards.compare_with_usual(client.url, ["990,000 invalid tool calls"], seconds=0)
    assert result.details["longest"] >= result.value >= 0 and list(result.peers) == ["the usual"]
    assert client.metrics()['tgi_request_failure{err="validation"}'] >= 1
    with pytest.raises(ServerError, match="failed"):  # this model's context is too short for it
        list(guards.compare_with_usual(client.url, ["12 such echoes, which are allowed"], seconds=0))


def test_a_server_that_is_not_there_is_an_error_of_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match="refused"):
            load_server(f"http://127.0.0.1:{unused.getsockname()[1]}", "tgi", LOAD)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_comparison_gives_the_engine_like_work_both_ways_and_no_prompt_twice(client, loaded, monkeypatch, protocol):
    submit, seen = loaded.engine.submit, []
    monkeypatch.setattr(loaded.engine, "submit", lambda requests, to: seen.extend(requests) or submit(requests, to))
    load = replace(LOAD, prompt_words=6, sampling=MODEL_CARD_SAMPLING)
    throughput, *_ = compare_with_engine(
        TextModel(loaded, Tokenizer(byte_tokenizer())), client.url, protocol, load, rounds=1
    )
    assert len({tuple(request.prompt) for request in seen}) == len(seen) == 10
    for request in seen:
        assert (request.max_new_tokens, vars(request.sampling) | MODEL_CARD_SAMPLING) == (6, vars(request.sampling))
    assert list(throughput.peers) == ["in process"]
