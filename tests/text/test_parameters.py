"""The rules that fill in what a request leaves unset."""

import pytest
from transformers import GenerationConfig

from optimum_tpu.engine.request import Sampling
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.parameters import GenerationParameters

GREEDY = GenerationConfig()
SAMPLES = GenerationConfig(do_sample=True, temperature=0.5, top_p=0.9, repetition_penalty=1.1)


@pytest.mark.parametrize(
    ("given", "on_greedy_checkpoint", "on_sampling_checkpoint"),
    [
        ({}, 0, 0.5),
        ({"seed": 1, "repetition_penalty": 2}, 0, 0.5),
        ({"top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0}, 0, 0.5),
        ({"top_k": -1}, 0, 0.5),
        ({"top_k": 5}, 1, 0.5),
        ({"top_p": 0.0}, 1, 0.5),
        ({"min_p": 0.1}, 1, 0.5),
        ({"typical_p": 0.9}, 1, 0.5),
        ({"do_sample": True}, 1, 0.5),
        ({"temperature": 2}, 2, 2),
        ({"temperature": 0, "do_sample": True, "top_k": 5}, 0, 0),
        ({"do_sample": False, "temperature": 2, "top_k": 5}, 0, 0),
    ],
)
def test_what_switches_sampling_on(given, on_greedy_checkpoint, on_sampling_checkpoint):
    parameters = GenerationParameters(**given)
    assert parameters.sampling(GREEDY).temperature == on_greedy_checkpoint
    assert parameters.sampling(SAMPLES).temperature == on_sampling_checkpoint


def test_the_checkpoint_supplies_the_defaults_unless_they_are_declined():
    expected = Sampling(temperature=0.5, top_k=50, top_p=0.8, repetition_penalty=1.1, seed=1)
    assert GenerationParameters(top_p=0.8, seed=1).sampling(SAMPLES) == expected
    assert GenerationParameters(seed=1, use_checkpoint_defaults=False).sampling(SAMPLES) == Sampling(seed=1)


@pytest.mark.parametrize(
    ("job", "row", "temperature"),
    [
        ({}, {}, 0),
        ({}, {"top_k": 5}, 1),
        ({"temperature": 0}, {"top_p": 1}, 0),
        ({"temperature": 0}, {"do_sample": True}, 1),
        ({"temperature": 2}, {"do_sample": False}, 0),
        ({"do_sample": False}, {"temperature": 2}, 2),
    ],
)
def test_the_row_and_then_the_job_decide_whether_to_sample(job, row, temperature):
    parameters = GenerationParameters(**job).overridden_by(GenerationParameters(**row))
    assert parameters.sampling(GREEDY).temperature == temperature


@pytest.mark.parametrize(
    ("given", "room", "limit"),
    [({}, 900, 256), ({}, 9, 9), ({}, 0, 1), ({"fill_context": True}, 900, 900), ({"max_new_tokens": 0}, 900, 0)],
)
def test_the_default_length_fits_the_context(given, room, limit):
    assert GenerationParameters(**given).new_token_limit(room) == limit


@pytest.mark.parametrize("given", [{"top_k": -2}, {"top_p": 2}, {"temperature": -1, "do_sample": False}])
def test_a_value_out_of_range_is_refused_by_name(given):
    with pytest.raises(InvalidInputError, match=next(iter(given))):
        GenerationParameters(**given)
