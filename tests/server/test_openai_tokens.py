"""Tokens and their scores on OpenAI's routes: vLLM's parameters, and a prompt that is scored once."""

import pytest

from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.protocols.prompt_scores import MAX_PROMPT_LOGPROBS, score_prompts
from optimum_tpu.text.stream import ReplyDecoder
from tests.models import byte_tokenizer
from tests.server.harness import HELLO

encode = byte_tokenizer().encode
EOS = byte_tokenizer().eos_token_id
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
PROMPTS = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": HELLO}}


def text(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def streamed(events, index):
    return [choice for event in events[:-1] for choice in event["choices"] if choice["index"] == index]


def test_eos_can_be_ignored_and_other_tokens_can_end_the_reply(client, say):
    say([*encode("ab"), EOS, *encode("cde")])
    for path, prompt in PROMPTS.items():
        for fields, expected in [
            ({}, ("ab", "stop")),
            ({"ignore_eos": True}, ("abcd", "length")),
            ({"stop_token_ids": encode("b")}, ("a", "stop")),
            ({"stop_token_ids": encode("d"), "ignore_eos": True}, ("abc", "stop")),
        ]:
            (choice,) = client.json(path, max_tokens=5, **prompt, **fields)["choices"]
            assert (text(choice), choice["finish_reason"]) == expected


def test_token_ids_are_where_vllm_puts_them_whole_or_streamed(client, say):
    say("é!")  # its first token releases no text
    generated = [*encode("é!"), EOS]
    body = {"n": 2, "return_token_ids": True}

    events = client.events(COMPLETIONS, prompt=["a", "bc"], **body)
    for index, choice in enumerate(client.complete(["a", "bc"], **body)):
        first, *rest = streamed(events, index)
        assert choice["prompt_token_ids"] == first["prompt_token_ids"] == encode(["a", "bc"][index // 2])
        assert choice["token_ids"] == [id for chunk in (first, *rest) for id in chunk["token_ids"]] == generated
        assert not any("prompt_token_ids" in chunk for chunk in rest)

    prompt = [token["id"] for token in client.json("/chat_tokenize", messages=HELLO)["tokenize_response"]]
    reply = client.json(CHAT, messages=HELLO, logprobs=True, **body)
    events = client.events(CHAT, messages=HELLO, **body)
    assert reply["prompt_token_ids"] == events[0]["prompt_token_ids"] == prompt
    for index, choice in enumerate(reply["choices"]):
        assert choice["token_ids"] == [id for x in streamed(events, index) for id in x["token_ids"]] == generated
        assert len(choice["logprobs"]["content"]) == len(generated)


def test_continuous_usage_counts_each_choice_up_to_each_chunk(client, say):
    say("abc")
    options = {"include_usage": True, "continuous_usage_stats": True}
    for path, prompt in PROMPTS.items():
        *chunks, last, _ = client.events(path, n=2, stream_options=options, **prompt)
        length = last["usage"]["prompt_tokens"]
        expected = [{"prompt_tokens": length, "completion_tokens": i, "total_tokens": length + i} for i in (1, 2, 3, 4)]
        for index in range(2):
            assert [chunk["usage"] for chunk in chunks if chunk["choices"][0]["index"] == index] == expected
        assert last["usage"]["completion_tokens"] == 8


def test_prompt_logprobs_are_those_of_echo_in_vllms_shape(client):
    reply = client.json(CHAT, messages=HELLO, max_tokens=1, n=2, prompt_logprobs=2, return_token_ids=True)
    prompt = reply["prompt_token_ids"]
    (echoed,) = client.complete(prompt, max_tokens=0, echo=True, logprobs=2)
    choices = client.complete(prompt, max_tokens=1, n=2, prompt_logprobs=2, logprobs=0)
    columns = [echoed["logprobs"][name][1:] for name in ("token_logprobs", "top_logprobs")]
    for first, *positions in (reply["prompt_logprobs"], *(choice["prompt_logprobs"] for choice in choices)):
        assert first is None
        for id, entries, logprob, top in zip(prompt[1:], positions, *columns, strict=True):
            assert entries[str(id)]["logprob"] == pytest.approx(logprob, abs=1e-4)
            ranked = sorted((entry["rank"], entry["logprob"]) for entry in entries.values() if entry["rank"])
            assert [rank for rank, _ in ranked] == [1, 2]
            assert [x for _, x in ranked] == pytest.approx(sorted(top.values(), reverse=True)[:2], abs=1e-4)
        assert "".join(entries[str(id)]["decoded_token"] for id, entries in zip(prompt[1:], positions)).count("Hi")
    assert [len(choice["logprobs"]["top_logprobs"][0]) for choice in choices] == [1, 1]  # `logprobs` is its own number
    assert "prompt_logprobs" in client.post(COMPLETIONS, prompt="Hi", prompt_logprobs=1, stream=True).text


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_prompt_is_scored_once_for_all_its_choices_even_if_they_overtake_it(client, loaded, monkeypatch, max_tokens):
    submit = loaded.engine.submit
    scoring = []

    def scores_last(requests, listener):
        scoring.append([request.prompt_logprobs for request in requests])
        updates = []

        def collect(update):
            updates.append(update)
            if sum(bool(x.finish) for x in updates) == len(requests):
                for held in sorted(updates, key=lambda x: requests[x.index].prompt_logprobs):
                    listener(held)

        return submit(requests, collect)

    prompts = ["one", "three"]
    body = {"echo": True, "logprobs": 2, "max_tokens": max_tokens}
    alone = client.complete(prompts, **body)
    monkeypatch.setattr(loaded.engine, "submit", scores_last)
    whole = client.complete(prompts, n=3, **body)
    events = client.events(COMPLETIONS, prompt=prompts, n=3, **body)
    assert scoring == [[True, False, False] * 2] * 2 and events[-1] == "[DONE]"
    for index, choice in enumerate(whole):
        expected = alone[index // 3]
        chunks = streamed(events, index)
        joined = {name: [x for chunk in chunks for x in chunk["logprobs"][name]] for name in expected["logprobs"]}
        assert choice["text"] == "".join(chunk["text"] for chunk in chunks) == expected["text"]
        for logprobs in (choice["logprobs"], joined):
            assert logprobs["text_offset"] == expected["logprobs"]["text_offset"]
            assert logprobs["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-4)


def test_the_limit_on_a_prompts_logprobs_leaves_one_for_each_token_alone():
    decoders = [ReplyDecoder(Request([5] * (MAX_PROMPT_LOGPROBS // 2), 1), lambda _: "") for _ in range(3)]
    score_prompts(decoders, top=1)  # as lm-eval asks
    score_prompts(decoders[:1], top=2)
    for top, copies in ((3, 1), (0, 3)):
        with pytest.raises(InvalidInputError, match=f"at most {MAX_PROMPT_LOGPROBS}"):
            score_prompts(decoders[:1], top, copies)
