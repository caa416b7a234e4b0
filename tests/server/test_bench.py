"""The load generator, against this server."""

import socket

import pytest

from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench.http import PROTOCOLS, Load, ServerError, compare_with_engine, load_server
from tests.models import byte_tokenizer

LOAD = Load(clients=3, requests=5, prompt_words=3, new_tokens=6)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_counts_the_tokens_that_the_server_generated(serve, protocol):
    client = serve(api_key="sesame")
    throughput, *times = load_server(client.url, protocol, LOAD, "sesame")
    metrics = client.metrics()
    assert metrics["tgi_request_success"] == 5
    assert throughput.details["tokens"] == metrics["tgi_request_generated_tokens_sum"]
    assert [list(result.details) for result in times] == [["p50", "p90", "p99"]] * 2
    with pytest.raises(ServerError, match="401"):
        load_server(client.url, protocol, LOAD)


def test_a_server_that_is_not_there_is_an_error_of_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match="refused"):
            load_server(f"http://127.0.0.1:{unused.getsockname()[1]}", "tgi", LOAD)


def test_the_comparison_gives_the_engine_the_same_work_both_ways(loaded, monkeypatch):
    submit, warm_up, prompts = loaded.engine.submit, loaded.engine.warm_up, []

    def record(requests, listener):
        prompts.extend((list(request.prompt), request.max_new_tokens) for request in requests)
        return submit(requests, listener)

    monkeypatch.setattr(loaded.engine, "submit", record)
    monkeypatch.setattr(loaded.engine, "warm_up", lambda: warm_up() or prompts.clear())  # which has requests of its own
    throughput, *_ = compare_with_engine(loaded, Tokenizer(byte_tokenizer()), load=LOAD, rounds=1)
    assert len(prompts) == 15 and sorted(prompts[5:10]) == sorted(prompts[10:])
    assert throughput.details["share of in-process"] == throughput.value / throughput.peers["in-process"]
