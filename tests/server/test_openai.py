"""OpenAI's routes."""

import math

import pytest
from transformers import GenerationConfig

from optimum_tpu.text.logprobs import finite
from tests.models import byte_tokenizer
from tests.server.harness import HELLO

(A,) = byte_tokenizer().encode("a")


def texts(choices):
    return [choice["text"] for choice in choices]


def token_counts(reply):
    return tuple(reply["usage"][name] for name in ("prompt_tokens", "completion_tokens", "total_tokens"))


def test_the_checkpoint_supplies_the_sampling_defaults(serve):
    client = serve(generation_config=GenerationConfig(do_sample=True, temperature=0.5, top_k=7, eos_token_id=2))
    default = client.complete(seed=1)
    assert default == client.complete(seed=1, temperature=0.5, top_k=7)
    assert default != client.complete(seed=1, temperature=0)
    assert default != client.complete(seed=1, top_k=-1)


def test_every_sampling_option_changes_the_text(client):
    options = [{}, {"top_p": 0.2}, {"top_k": 3}, {"min_p": 0.9}, {"temperature": 0.2}, {"repetition_penalty": 0.2}]
    options += [{"frequency_penalty": -2}, {"presence_penalty": -2}, {"seed": 2}]
    replies = [client.complete(**{"temperature": 1, "seed": 1, "max_tokens": 40} | x)[0]["text"] for x in options]
    assert len(set(replies)) == len(options)


def test_a_filter_switches_sampling_on_for_a_greedy_checkpoint(client):
    assert client.complete(top_p=1, seed=1) == client.complete() != client.complete(top_p=0.9, seed=1)


def test_logit_bias_and_min_tokens_apply(client):
    assert texts(client.complete(logit_bias={A: 100}, max_tokens=3)) == ["aaa"]
    (choice,) = client.complete(logit_bias={2: 100, A: 50}, min_tokens=2)
    assert (choice["text"], choice["finish_reason"]) == ("aa", "stop")


def test_choices_go_prompt_by_prompt_and_a_stream_joins_to_the_same(client):
    body = {"prompt": ["one", "three"], "n": 3, "temperature": 1, "seed": 5, "max_tokens": 6, "echo": True}
    whole = client.json("/v1/completions", **body)
    assert [choice["index"] for choice in whole["choices"]] == list(range(6))
    assert len(set(texts(whole["choices"]))) == 6
    assert texts(whole["choices"][3:]) == texts(client.complete(**body | {"prompt": "three"}))
    assert token_counts(whole) == (8, 36, 44)

    *chunks, usage, done = client.events("/v1/completions", stream_options={"include_usage": True}, **body)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert ["".join(x["text"] for x in choices if x["index"] == i) for i in range(6)] == texts(whole["choices"])
    assert sorted(x["index"] for x in choices if x["finish_reason"]) == list(range(6))
    assert (usage["choices"], token_counts(usage), done) == ([], token_counts(whole), "[DONE]")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_a_prompt_of_ids(client, say, max_tokens):
    say([])  # lm-eval drops the last entry, so EOS must have one too
    prompts = [byte_tokenizer().encode(text) for text in ("a" * 17, "é<|im_start|>b", "c")]
    choices = client.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens)
    for prompt, choice in zip(prompts, choices, strict=True):
        logprobs = choice["logprobs"]
        assert {len(column) for column in logprobs.values()} == {len(prompt) + max_tokens}
        assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
        for token, logprob, top in list(zip(*(logprobs[x] for x in ("tokens", "token_logprobs", "top_logprobs"))))[1:]:
            assert top[token] == logprob < 0 and len(top) in (2, 3)
    assert choices[1]["text"] == "é<|im_start|>b"
    assert choices[1]["logprobs"]["text_offset"][:4] == [0, 0, 1, 13]


def test_logprobs_are_the_models_own_and_strict_json_under_top_k_1(client):
    options = {"max_tokens": 4, "logprobs": True, "top_logprobs": 20}
    narrowed, greedy = (client.chat(**options, **x)["logprobs"]["content"] for x in ({"top_k": 1}, {}))
    for ours, theirs in zip(narrowed, greedy, strict=True):
        assert len(ours["top_logprobs"]) == 20 and ours["logprob"] == ours["top_logprobs"][0]["logprob"]
        expected = [top["logprob"] for top in theirs["top_logprobs"]]
        assert [top["logprob"] for top in ours["top_logprobs"]] == pytest.approx(expected, abs=1e-4)
    assert client.generate(top_k=1, top_n_tokens=5, details=True, max_new_tokens=2)
    assert math.isfinite(finite(-math.inf))


def test_a_chat_stream_gives_each_choice_a_role_and_an_end(client, say):
    say("ok")
    *chunks, done = client.events("/v1/chat/completions", messages=HELLO, n=2, max_completion_tokens=2)
    assert done == "[DONE]" and len({chunk["id"] for chunk in chunks}) == 1
    for index in range(2):
        own = [(x["delta"], x["finish_reason"]) for chunk in chunks for x in chunk["choices"] if x["index"] == index]
        assert own == [({"role": "assistant", "content": "o"}, None), ({"content": "k"}, "length")]
