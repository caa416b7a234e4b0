"""The connections between hosts, and what the hosts agree on, with a thread for each host."""

from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.loading import agreement
from optimum_tpu.runtimes.hosts import VARIABLES, Hosts, Rank
from tests.runtimes.hosts.threads import on_each, three_hosts


@pytest.fixture
def exits(monkeypatch):
    """The statuses that the hosts' processes would have ended with."""
    monkeypatch.delattr("sys.last_value", raising=False)
    return SimpleQueue()


@pytest.fixture
def three(exits, monkeypatch):
    with three_hosts(monkeypatch, lambda: exits.put(1)) as hosts:
        yield hosts


def test_arrays_arrive_whole_and_in_order(three):
    arrays = {"strided": np.arange(2**20, dtype=np.int32).reshape(4, -1).T, "empty": np.zeros((0, 3), np.float32)}
    three[0].send(["first"], arrays)
    three[0].send(["second"])
    for follower in three[1:]:
        (content, received), second = *follower.receive(), follower.receive()
        assert content == ["first"] and second == [(["second"], {})]
        for name, array in arrays.items():
            np.testing.assert_array_equal(received[name], array, strict=True)


def test_every_host_gathers_every_value(three):
    assert on_each(Hosts.gather, three, "abc") == [["a", "b", "c"]] * 3


def test_followers_end_with_status_0_when_the_first_host_ends(three, exits):
    three[0].leave()
    for follower in three[1:]:
        with pytest.raises(SystemExit) as stop:
            follower.receive()
        assert stop.value.code == 0
    assert exits.empty()


@pytest.mark.parametrize("failing", [0, 2])
def test_one_host_s_failure_stops_them_all(three, exits, failing):
    three[failing].fail("a step failed")
    for host in three:
        with pytest.raises(DeviceError, match="start the command again on every host"):
            host.receive()
    assert [exits.get() for _ in three] == [1, 1, 1]


def test_a_follower_that_leaves_a_loaded_model_stops_the_rest(three):
    three[0].has_model = True
    three[2].leave()
    with pytest.raises(DeviceError, match="host 0 was lost"):
        three[1].receive()


def test_hosts_with_other_options_or_weights_are_refused(three, model):
    blueprint = model._loaded.blueprint
    other = replace(blueprint, options=replace(blueprint.options, max_total_tokens=32))
    with pytest.raises(InvalidInputError, match="host 2 has another model, options"):
        on_each(agreement.agree_on_sizes, [blueprint, blueprint, other], three)
    readers = [lambda name, part, value=value: torch.full((4, 4), value) for value in (1.0, 2.0, 1.0)]
    with pytest.raises(InvalidInputError, match="host 1 has another set of weights"):
        on_each(agreement.compare_weights, [blueprint] * 3, readers, three)


@pytest.mark.parametrize(
    "values", [("127.0.0.1:1", "2", ""), ("127.0.0.1", "2", "0"), ("127.0.0.1:1", "2", "2"), ("", "two", "0")]
)
def test_an_incomplete_seat_is_refused_by_name(monkeypatch, values):
    for name, value in zip(VARIABLES, values):
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidInputError, match="OPTIMUM_TPU_HOST"):
        Rank.from_environment()
