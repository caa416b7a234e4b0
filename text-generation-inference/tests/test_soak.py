"""Mixed traffic on a cache so small that sequences preempt each other."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import Client, Process, parse_events, wait_for

REQUESTS, CLIENTS, KINDS = 2000, 64, 80
GRAMMARS = [{"type": "regex", "value": "[a-f]{4,12}"}, {"type": "json", "value": {"type": "array", "maxItems": 2}}]
INVALID = [
    ("/generate", {"inputs": ""}),
    ("/generate_stream", {"inputs": "a" * 200}),
    ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}}),
    ("/v1/completions", {"prompt": [[5], [-1]]}),
    ("/v1/chat/completions", {"messages": [{"role": "user"}], "top_k": 0.5}),
]
# The command as it is, except that it tells of each launch that repeats a step of several sequences.
LOGGING_REPEATS = """
import os, sys
from optimum_tpu.cli import main
from optimum_tpu.executor.executor import DeviceExecutor

def forward(executor, step, original=DeviceExecutor.forward):
    if step.repeats > 1 and len(step.chunks) > 1:
        os.write(2, b"<several sequences, repeated>\\n")
    original(executor, step)

DeviceExecutor.forward = forward
sys.exit(main())
"""


def valid_request(rng):
    prompt = rng.choice(["", "A prefix that others have too. "]) + "".join(rng.choices("abc é", k=rng.randint(1, 12)))
    options = rng.choice([{}, {"temperature": 0.8}, {"top_k": 20}, {"top_p": 0.7}]) | {"seed": rng.randrange(100)}
    options |= rng.choice([{}, {"repetition_penalty": 1.3}, {"frequency_penalty": 1}, {"stop": ["a", "Q"]}])
    count, grammar, stream = rng.randint(1, 24), rng.choice([None, None, *GRAMMARS]), rng.random() < 0.5
    native = {"inputs": prompt, "parameters": options | {"max_new_tokens": count, "grammar": grammar}}
    options |= {"max_tokens": count, "response_format": grammar, "n": rng.choice([1, 1, 2]), "stream": stream}
    return rng.choice(
        [
            ("/generate_stream" if stream else "/generate", native),
            ("/v1/completions", {"prompt": prompt, "echo": True, "logprobs": rng.choice([None, 1]), **options}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}], **options}),
        ]
    )


def outcome(client, path, body):
    """Each choice's text and its reason to end."""
    response = client.post(path, **body)
    assert response.status_code == 200, response.text
    streamed = response.headers["content-type"].startswith("text/event-stream")
    replies = parse_events(response.text) if streamed else [response.json()]
    if path.startswith("/generate"):
        return replies[-1]["generated_text"]
    choices = {}
    for choice in (choice for reply in replies if reply != "[DONE]" for choice in reply["choices"]):
        text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content", "")
        choices[choice["index"]] = (choices.get(choice["index"], ("",))[0] + text, choice["finish_reason"])
    return choices


@pytest.mark.long
@pytest.mark.optimized
@pytest.mark.parametrize("front_ends", ["0", "2"])
def test_under_load_every_reply_equals_its_solo_run_and_nothing_leaks(tmp_path, chat_checkpoint, runtime, front_ends):
    rng = random.Random(0)
    kinds = [valid_request(rng) for _ in range(KINDS)]
    flags = ("--max-total-tokens", "128", "--max-batch-total-tokens", "160", "--http-processes", front_ends)
    with Process(tmp_path / "log", chat_checkpoint, runtime, *flags, command=("-c", LOGGING_REPEATS)) as process:
        client = Client(process.url_after("Ready at"))
        compilations = client.metrics()["optimum_tpu_compilations_total"]
        solo = [outcome(client, *kind) for kind in kinds]

        def send(number):
            choose = random.Random(number)
            if number % 10 == 0:
                path, body = choose.choice(INVALID)
                assert client.post(path, **body).status_code == 422
            elif number % 10 == 5:  # hangs up while it is queued, or after some tokens
                body = {"prompt": "Hi", "max_tokens": 120, "min_tokens": 120, "stream": True}
                with client.send("/v1/completions", **body) as connection, connection.getresponse() as stream:
                    stream.read(choose.choice([0, 1, 1000]))
            else:
                kind = choose.randrange(KINDS)
                assert outcome(client, *kinds[kind]) == solo[kind]

        def metrics_after(numbers):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(send, numbers))
            held = ("tgi_queue_size", "tgi_batch_current_size", "optimum_tpu_cache_usage_ratio")
            wait_for(lambda: not any(map(client.metrics().__getitem__, held)))
            return client.metrics()

        early, late = metrics_after(range(REQUESTS // 4)), metrics_after(range(REQUESTS // 4, REQUESTS))
        assert "Traceback" not in process.log
        assert process.log.count("<several sequences, repeated>") > 100

    dropped, invalid = (late[f'tgi_request_failure{{err="{kind}"}}'] for kind in ("dropped", "validation"))
    assert late["tgi_request_count"] == KINDS + REQUESTS == late["tgi_request_success"] + dropped + invalid
    assert invalid == REQUESTS / 10 and dropped > REQUESTS / 20
    assert late["optimum_tpu_preemptions_total"] > 0 and late["optimum_tpu_prefix_hit_tokens_total"] > 0
    assert late["optimum_tpu_compilations_total"] == compilations
    assert late["process_resident_memory_bytes"] - early["process_resident_memory_bytes"] < 16 * 2**20
