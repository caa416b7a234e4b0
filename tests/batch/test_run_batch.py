"""The iterator gives what transformers gives, and reads only a little ahead."""

import itertools
import json
import math
import queue
import threading

import pytest
import torch
import transformers

from optimum_tpu.batch import run_batch
from optimum_tpu.errors import DeviceError, InvalidInputError

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def reference(chat_checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(chat_checkpoint).requires_grad_(False)


@pytest.fixture
def run(batch_model, batch_tokenizer):
    def run(rows, **keywords):
        return sorted(run_batch(batch_model, rows, tokenizer=batch_tokenizer, **keywords), key=lambda x: x["row"])

    return run


@pytest.fixture
def expected(reference, batch_tokenizer):
    def expected(prompt, **keywords):
        ids = batch_tokenizer.encode(prompt)
        new = reference.generate(torch.tensor([ids]), **keywords)[0, len(ids) :].tolist()
        return {
            "text": batch_tokenizer.decode(new, skip_special_tokens=True),
            "finish_reason": "stop" if new[-1] == batch_tokenizer.eos_token_id else "length",
            "prompt_tokens": len(ids),
            "completion_tokens": len(new),
        }

    return expected


def test_results_equal_transformers(run, expected, batch_tokenizer):
    chat = batch_tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    rows = [
        {"prompt": " Grüße, 世界\r\n", "id": "a"},
        {"messages": HELLO},
        {"prompt": "b", "max_tokens": 20, "repetition_penalty": 1.5},
        {"prompt": "c", "logit_bias": {2: 99}, "min_new_tokens": 3},
    ]
    assert run(rows, max_new_tokens=9) == [
        {"id": "a", "row": 0, **expected(rows[0]["prompt"], max_new_tokens=9)},
        {"id": 1, "row": 1, **expected(chat, max_new_tokens=9)},
        {"id": 2, "row": 2, **expected("b", max_new_tokens=20, repetition_penalty=1.5)},
        {"id": 3, "row": 3, **expected("c", max_new_tokens=9, sequence_bias={(2,): 99.0}, min_new_tokens=3)},
    ]


def test_a_stop_string_ends_its_row_where_it_appears(run, batch_tokenizer):
    letters = dict.fromkeys(batch_tokenizer.encode("abcdefgh"), 99)  # so that a token is a character
    settings = {"logit_bias": letters, "temperature": 1, "seed": 3}
    text = run([{"prompt": "a"}], max_new_tokens=12, **settings)[0]["text"]
    cut = text.index(stop := text[6:9])
    for most in (cut + 3, 900):
        (result,) = run([{"prompt": "a"}], stop=["never", stop], max_new_tokens=most, **settings)
        assert (result["text"], result["finish_reason"], result["completion_tokens"]) == (text[:cut], "stop", cut + 3)


def test_seeds_follow_the_row(run):
    rows, settings = [{"prompt": "a"}] * 6 + [{"prompt": "a", "seed": 5}] * 2, {"temperature": 1, "max_new_tokens": 12}
    whole = run(rows, **settings)
    texts = [result["text"] for result in whole]
    assert len(set(texts)) == 7 and texts[6] == texts[7]
    assert [run(rows, shard=(i, 3), **settings) for i in range(3)] == [whole[i::3] for i in range(3)]
    assert [a == b for a, b in zip(run(rows, seed=1, **settings), whole)] == [False] * 6 + [True] * 2


def test_scores_equal_transformers_loss(run, reference, batch_tokenizer):
    chat = batch_tokenizer.apply_chat_template(HELLO, tokenize=False)
    rows = [{"prompt": "a text that takes several steps to run"}, {"prompt": "2+2=", "completion": "four"}]
    *results, single = run([*rows, {"messages": HELLO}, {"prompt": "a"}], score=True)
    for result, (text, first) in zip(results, [(rows[0]["prompt"], 1), ("2+2=four", 4), (chat, 1)], strict=True):
        ids = torch.tensor([batch_tokenizer.encode(text)])
        loss = float(reference(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < first, -100)).loss)
        assert (result["prompt_tokens"], result["scored_tokens"]) == (ids.shape[1], ids.shape[1] - first)
        assert result["log_likelihood"] == pytest.approx(-loss * result["scored_tokens"], abs=1e-3)
        assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert "nothing to score" in single["error"]


def test_rows_that_cannot_run_do_not_stop_the_rest(run, batch_tokenizer):
    nothing = dict.fromkeys(range(len(batch_tokenizer)), -math.inf)
    rows = [{"prompt": "a" * 2000}, {"prompt": "\ud83d"}, {"prompt": "a", "logit_bias": nothing}, {"prompt": "a"}]
    *bad, good = run(rows, max_new_tokens=2)
    for row, cause in enumerate(["max_total_tokens", "not valid Unicode", "ruled out"]):
        assert bad[row]["error"].startswith(f"row {row}: ") and cause in bad[row]["error"]
    assert good["completion_tokens"] == 2


def test_a_failed_device_stops_the_job_and_blames_no_row(run, batch_model, monkeypatch):
    monkeypatch.setattr(batch_model._loaded.engine.executor, "forward", lambda chunks: 1 / 0)
    with pytest.raises(DeviceError, match="division by zero"):
        run([{"prompt": "a"}])


def test_results_come_as_they_finish_and_endless_input_is_read_only_a_little_ahead(batch_model, batch_tokenizer):
    readers, engine = [], batch_model._loaded.engine

    def rows():
        yield {"prompt": "slow", "max_new_tokens": 1000, "min_new_tokens": 1000}
        while True:
            readers.append(threading.current_thread())
            yield {"prompt": "a", "max_new_tokens": 1}

    results = run_batch(batch_model, rows(), tokenizer=batch_tokenizer)
    assert 0 not in [result["row"] for result in itertools.islice(results, 3)]
    batch_model.generate(torch.tensor([[5]]), max_new_tokens=20)  # time for a reader with no bound to run on
    assert len(readers) <= 3 + 4 * engine.limits.max_batch_size and threading.current_thread() not in readers
    results.close()
    readers[0].join(60)
    batch_model(torch.tensor([[5]]))  # the engine takes the cancellations no later than this request
    assert not readers[0].is_alive() and engine.stats().running == engine.stats().waiting == 0


def test_a_reader_that_fails_loses_no_row_before_it(batch_model, batch_tokenizer):
    rows = ({"prompt": "a", "max_new_tokens": 6 // n} for n in (1, 2, 0))
    results = run_batch(batch_model, rows, tokenizer=batch_tokenizer)
    assert {next(results)["row"], next(results)["row"]} == {0, 1}
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_the_iterator_resumes_an_output(loads, chat_checkpoint, tmp_path, results, run):
    (prompts := tmp_path / "in.json").write_text(json.dumps(list("abcdef")))
    job = (chat_checkpoint, prompts, tmp_path / "out.jsonl")
    first = run_batch(*job, max_new_tokens=3)
    yielded = [next(first), next(first)]
    first.close()
    yielded += run_batch(*job, max_new_tokens=3)
    assert sorted(yielded, key=lambda x: x["row"]) == results(job[2]) == run(prompts, max_new_tokens=3)


@pytest.mark.parametrize(
    ("inputs", "keywords", "cause"),
    [
        (["What is a TPU?"], {}, "no file 'What is a TPU"),
        (iter(["a.jsonl"]), {}, "list of files"),
        ([{"prompt": "a"}], {"output": "out.jsonl"}, "`output` needs a model id"),
        ([{"prompt": "a"}], {"dtype": "bfloat16"}, "already loaded"),
        ([{"prompt": "a"}], {"num_beams": 2}, "`num_beams` is not supported"),
    ],
)
def test_misuse_is_named(run, inputs, keywords, cause):
    with pytest.raises(InvalidInputError, match=cause):
        run(inputs, **keywords)


def test_a_row_runs_without_waiting_for_the_next(batch_model, batch_tokenizer):
    """A caller may make each row from the result of the one before."""
    rows = queue.SimpleQueue()
    rows.put({"prompt": "a"})
    texts = []
    for result in run_batch(batch_model, iter(rows.get, None), tokenizer=batch_tokenizer, max_new_tokens=2):
        texts.append(result["text"])
        rows.put({"prompt": f"a{result['text']}"} if len(texts) < 3 else None)
    assert len(texts) == 3
