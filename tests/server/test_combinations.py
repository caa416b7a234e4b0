"""A soak over features in combination: each reply in a crowd equals the same request's alone, whole and undrafted.

A seed draws the model, its format, its adapters and its drafts, and then the requests. `--soak N` runs N seeds.
"""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pytest

from optimum_tpu.engine.limits import Pace
from optimum_tpu.engine.speculation.draft_model import DraftModel
from optimum_tpu.options import LoadOptions
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import load_text_model
from tests.models import byte_tokenizer, reference, save_chat_checkpoint
from tests.server.harness import Client, wait_for
from tests.training.loras import saved

pytestmark = pytest.mark.long
REQUESTS = 250  # for each seed
MODEL_TYPES = ("qwen3_next", "gemma3_text", "llama", "deepseek_v3", "gpt_oss", "lfm2", "mixtral")
LETTERS = byte_tokenizer().encode("abcd")
PATTERN = "([a-c]{2}|d ){3,12}"
SCHEMA = {"type": "array", "items": {"enum": ["ab", "abc", 1]}, "minItems": 4, "maxItems": 8}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("soak")))


class Call(NamedTuple):
    path: str
    body: dict
    text_of_reply: Any
    text_of_event: Any

    def text(self, client, stream):
        if not stream:
            return self.text_of_reply(client.json(self.path, **self.body)) or ""
        response = client.post(self.path, **self.body, stream=True)
        assert response.status_code == 200, response.text
        events = map(json.loads, re.findall(r"(?m)^data: (\{.*)", response.content.decode()))
        return "".join(self.text_of_event(event) or "" for event in events)


def random_call(rng, adapters):
    prompt = rng.choice(["", "abcab" * 4, "dcba" * 10]) + "".join(rng.choices("abcd ", k=rng.randint(1, 20)))
    chat = [{"role": "user", "content": prompt}]
    adapter = rng.choice([None, *adapters])
    length = rng.randint(1, 40)
    sampling = rng.choice([{"temperature": 0}, {"temperature": 0.5, "top_p": 0.8}, {"temperature": 1}])
    openai = {"model": adapter or "tiny", "max_tokens": length, "seed": rng.randrange(99), **sampling}
    openai |= rng.choice([{}, {"frequency_penalty": 0.3}, {"stop": ["cab", "dd"]}])
    openai["logit_bias"] = dict.fromkeys(rng.sample(LETTERS, 3), 7)
    schema = rng.choice([None, {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}])
    tgi = {"max_new_tokens": length, "adapter_id": adapter, "return_full_text": False, "repetition_penalty": 0.8}
    tgi["grammar"] = rng.choice([None, {"type": "regex", "value": PATTERN}])
    greedy = {"model": adapter or "tiny", "temperature": 0}
    calls = [
        Call(
            "/v1/completions",
            openai | {"prompt": prompt},
            lambda reply: reply["choices"][0]["text"],
            lambda event: event["choices"][0]["text"],
        ),
        Call(
            "/v1/chat/completions",
            openai | {"messages": chat, "response_format": schema},
            lambda reply: reply["choices"][0]["message"]["content"],
            lambda event: event["choices"][0]["delta"].get("content"),
        ),
        Call(
            "/",
            {"inputs": prompt, "parameters": tgi},
            lambda reply: reply[0]["generated_text"],
            lambda event: event["generated_text"],
        ),
        Call(
            "/v1/messages",
            greedy | {"messages": chat, "max_tokens": length},
            lambda reply: "".join(block["text"] for block in reply["content"]),
            lambda event: event.get("delta", {}).get("text"),
        ),
        Call(
            "/v1/responses",
            greedy | {"input": prompt, "max_output_tokens": length},
            lambda reply: "".join(part["text"] for item in reply["output"] for part in item["content"]),
            lambda event: event.get("delta"),
        ),
    ]
    return rng.choice(calls)


def random_options(rng, model_type, folder, chat_checkpoint):
    options = {
        "tensor_parallel": rng.choice([1, 1, 2]),
        "quantize": rng.choice([None, "int8", "fp8", "int4"]),
        "max_batch_size": 8,
        "max_step_tokens": 16,
        "max_total_tokens": 160,
        "cache_tokens": rng.choice([320, 2048]),  # the first preempts
        "speculate": rng.choice([2, 7]),
        "draft_model": rng.choice([None, str(chat_checkpoint)]),
    }
    if rng.random() < 0.6:
        module = reference(model_type, vocab_size=len(byte_tokenizer()))
        targets = ["o_proj", "out_proj"]
        names = {"one": 1, "two": 2}
        options["lora_adapters"] = {x: saved(module, folder / x, seed=names[x], target_modules=targets) for x in names}
    return options


def test_each_reply_equals_its_solo_run_and_nothing_leaks(seed, tmp_path, chat_checkpoint, runtime, monkeypatch):
    monkeypatch.setattr(Pace, "seconds", lambda *_: 0.006)  # as a large model's, or drafts would not be worth it
    monkeypatch.setattr(DraftModel, "seconds", lambda *_: 1e-6)
    rng = random.Random(seed)
    model_type = MODEL_TYPES[seed % len(MODEL_TYPES)]
    checkpoint = save_chat_checkpoint(tmp_path / "model", model_type=model_type)
    options = random_options(rng, model_type, tmp_path, chat_checkpoint)
    calls = [random_call(rng, options.get("lora_adapters", ())) for _ in range(REQUESTS)]
    model = load_text_model(str(checkpoint), LoadOptions(runtime=runtime, **options))
    engine = model.engine

    def in_the_crowd(call, streams, follows_one_that_leaves):
        if follows_one_that_leaves:
            with client.send(call.path, **call.body, stream=True) as connection:
                connection.getresponse()
        return call.text(client, streams)

    def alone(call):
        engine.change(lambda: None)  # which empties the prefix cache
        return call.text(client, stream=False)

    with model, in_background(Settings(port=0, skip_warmup=True), model, "tiny") as url:
        client = Client(url)
        replies = []
        for crowd, part in zip((12, 2, 4, 12, 2), range(0, REQUESTS, REQUESTS // 5)):  # 12 leave no room for drafts
            ways = [(x, rng.random() < 0.5, rng.random() < 0.1) for x in calls[part : part + REQUESTS // 5]]
            with ThreadPoolExecutor(crowd) as pool:
                replies += pool.map(in_the_crowd, *zip(*ways))
        wait_for(lambda: not (stats := engine.stats()).running and not stats.waiting)
        metrics = client.metrics()
        assert 0 < metrics["optimum_tpu_accepted_tokens_total"] < metrics["optimum_tpu_drafted_tokens_total"]
        slots = engine._scheduler.cache.slots
        assert engine.stats().used_pages == 0 and not (slots and any(slots.pool.holders))

        engine.speculation = None
        assert [(call.body, reply) for call, reply in zip(calls, replies) if reply != alone(call)] == [], options
