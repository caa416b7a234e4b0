"""`generate()` gives what transformers gives, argument by argument."""

import signal
import threading
import time

import pytest
import torch
import transformers as hf

from optimum_tpu import InvalidInputError, UnsupportedError
from optimum_tpu.api import forward
from tests.models import VOCABULARY, assert_drawn_from, byte_tokenizer, padded, prompts, reference

ROWS = prompts(7, 7)
TOKENIZER = byte_tokenizer()


class FavourEven(hf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores + (torch.arange(scores.shape[1]) % 2 == 0)


class StopRowByRow(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] == torch.tensor([9, 12])


WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True}
# Each takes the tokens of a plain greedy run, `[row][step]`, so that it can aim at them.
ON_DEVICE = {
    "max_length": lambda t: {"max_new_tokens": None, "max_length": 12},
    "default length": lambda t: {"max_new_tokens": None},
    "one eos": lambda t: {"eos_token_id": t[0][3]},
    "several eos": lambda t: {"eos_token_id": [t[0][1], t[1][4]], "pad_token_id": 1},
    "min_new_tokens": lambda t: {"eos_token_id": [t[0][1], t[1][4]], "min_new_tokens": 3},
    "min_length": lambda t: {"eos_token_id": t[0][0], "min_length": 11},
    "repetition_penalty": lambda t: {"repetition_penalty": 0.4},
    **{
        f"no_repeat_ngram_size {size}": lambda t, size=size: {
            "no_repeat_ngram_size": size,
            "repetition_penalty": 0.1,
            "max_new_tokens": 20,
        }
        for size in (1, 2, 3)
    },
    "sequence_bias": lambda t: {"sequence_bias": [[[t[0][2]], -5.0], [[9], 1.0]]},
    "suppress_tokens": lambda t: {"suppress_tokens": [t[0][0], t[1][2]], "repetition_penalty": 1.4},
    "generation_config": lambda t: {"generation_config": hf.GenerationConfig(repetition_penalty=0.5, max_new_tokens=3)},
    "stop_strings": lambda t: {
        "stop_strings": [TOKENIZER.decode(x) for x in t[0] if x < 97][:1],
        "tokenizer": TOKENIZER,
    },
    "stopping_criteria": lambda t: {"stopping_criteria": hf.StoppingCriteriaList([StopRowByRow()])},
    "criteria without eos": lambda t: {"stopping_criteria": [StopRowByRow()], "eos_token_id": None},
    "max_time": lambda t: {"max_time": 0.0},
    "one candidate": lambda t: {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    "no cache": lambda t: {"use_cache": False, "max_new_tokens": 4},
    "static cache": lambda t: {"cache_implementation": "static", "max_new_tokens": 4},
    "return_dict": lambda t: {"return_dict_in_generate": True, "max_new_tokens": 4},
}
IN_THEIR_LOOP = {
    "beams": lambda t: {"num_beams": 3},
    "beams returned": lambda t: {
        "num_beams": 4,
        "num_return_sequences": 2,
        "length_penalty": 0.5,
        "eos_token_id": t[0][3],
    },
    "beam scores": lambda t: {"num_beams": 2, "return_dict_in_generate": True, "output_scores": True},
    "scores and logits": lambda t: {
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
        "repetition_penalty": 2.0,
    },
    "logits_processor": lambda t: {"logits_processor": hf.LogitsProcessorList([FavourEven()])},
    "seeded sampling without repeats": lambda t: {"do_sample": True, "no_repeat_ngram_size": 1},
    "seeded sampling with scores": lambda t: {"do_sample": True, **WITH_SCORES},
    "scores past a row's eos": lambda t: {"eos_token_id": t[0][2], "pad_token_id": 1, **WITH_SCORES},
    "scores past a criterion": lambda t: {"stopping_criteria": [StopRowByRow()], **WITH_SCORES},
    "scores without repeats": lambda t: {"no_repeat_ngram_size": 1, "use_cache": False, **WITH_SCORES},
    "bad_words_ids": lambda t: {"bad_words_ids": [t[0][1:3], t[1][:1]]},
    "long sequence_bias": lambda t: {"sequence_bias": [[t[0][1:3], -9.0]]},
    "prefix_allowed_tokens_fn": lambda t: {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row, 20, len(ids)]},
    "forced_eos_token_id": lambda t: {"forced_eos_token_id": 2},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": [t[0][0]]},
    "length penalty": lambda t: {"exponential_decay_length_penalty": (1, 2.0)},
    "a processor without cache": lambda t: {"use_cache": False, "logits_processor": [FavourEven()]},
    "seeded epsilon sampling": lambda t: {"do_sample": True, "epsilon_cutoff": 0.01},
    "seeded beam sampling": lambda t: {"do_sample": True, "num_beams": 2},
}
FOR_ONE_ROW = {
    "guidance": {"guidance_scale": 2.0},
    "prompt lookup": {"prompt_lookup_num_tokens": 3, "repetition_penalty": 0.2},
    "seeded prompt lookup": {"prompt_lookup_num_tokens": 3, "do_sample": True},
    "an assistant": {"assistant_model": reference("llama", layers=1, seed=1)},
}
SAMPLED = {
    "defaults": {},
    "temperature": {"temperature": 0.5, "top_k": 0},
    "top_k": {"top_k": 7, "temperature": 2.0},
    "top_p": {"top_p": 0.3, "top_k": 0},
    "min_p": {"min_p": 0.4},
    "typical_p": {"typical_p": 0.15, "top_k": 0},
    "all at once": {
        "temperature": 0.8,
        "top_k": 30,
        "top_p": 0.8,
        "min_p": 0.05,
        "typical_p": 0.7,
        "repetition_penalty": 1.5,
    },
}


def both(model, llama, rows, arguments):
    for candidate in (model, llama):
        hf.set_seed(0)
        yield candidate.generate(**padded(rows), **{"max_new_tokens": 8} | arguments)


@pytest.mark.parametrize("name", [*ON_DEVICE, *IN_THEIR_LOOP])
def test_an_argument_does_what_it_does_in_transformers(model, llama, name, monkeypatch):
    plain = llama.generate(**padded(ROWS), max_new_tokens=8)
    if name in ON_DEVICE:
        monkeypatch.delattr(forward, "run")
    ours, theirs = both(model, llama, ROWS, (ON_DEVICE | IN_THEIR_LOOP)[name](plain[:, 7:].tolist()))
    if isinstance(theirs, torch.Tensor):
        assert ours.tolist() == theirs.tolist() != plain.tolist()
        return
    assert ours.keys() == theirs.keys()
    for key in theirs.keys() - {"cache", "past_key_values"}:
        torch.testing.assert_close(ours[key], theirs[key], atol=1e-4, rtol=1e-4)


def test_greedy_scores_come_from_one_request_for_each_row(model, llama, monkeypatch):
    submit, submitted = model._loaded.engine.submit, []
    monkeypatch.setattr(model._loaded.engine, "submit", lambda new, to: submitted.extend(new) or submit(new, to))
    ours, theirs = both(model, llama, ROWS, {"eos_token_id": None, "repetition_penalty": 1.5, **WITH_SCORES})
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=1e-4)
    assert len(submitted) == len(ROWS)


@pytest.mark.parametrize("name", FOR_ONE_ROW)
def test_a_decoding_method_for_one_row_equals_transformers(model, llama, name):
    assert torch.equal(*both(model, llama, ROWS[:1], FOR_ONE_ROW[name]))


def test_beams_over_a_padded_batch_equal_transformers(model, llama):
    assert torch.equal(*both(model, llama, prompts(3, 18), {"num_beams": 3}))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"logits_processor": [FavourEven()]},
        {"logits_processor": [FavourEven()], "use_cache": False},
        {"num_beams": 2},
    ],
    ids=["on the device", "in their loop", "without a cache", "beams"],
)
def test_each_row_of_a_right_padded_batch_goes_on_as_it_does_unpadded(model, llama, arguments, monkeypatch):
    if not arguments:
        monkeypatch.delattr(forward, "run")
    rows = prompts(3, 7, 6)
    settings = {"max_new_tokens": 5, "eos_token_id": None, **arguments}
    batch = padded(rows, side="right")
    ours = model.generate(**batch, **settings)
    alone = [llama.generate(**padded([row]), **settings)[0, len(row) :] for row in rows]
    assert torch.equal(ours, torch.cat([batch["input_ids"], torch.stack(alone)], 1))
    assert torch.equal(ours[1], llama.generate(**batch, **settings)[1])


def test_prompt_lookup_goes_on_from_the_last_token_before_right_padding(model, llama):
    prompt = [5, 0, 0, 9, 5]  # the padding that follows matches inside it, so that there is a draft at once
    inputs = {"input_ids": torch.tensor([[*prompt, 0, 0]]), "attention_mask": torch.tensor([[1] * 5 + [0] * 2])}
    ours = model.generate(**inputs, prompt_lookup_num_tokens=2, max_new_tokens=5)
    assert torch.equal(ours[:, 7:], llama.generate(**padded([prompt]), max_new_tokens=5)[:, 5:])


@pytest.mark.parametrize("outside", [VOCABULARY, 999, -1])
@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "eos_token_id"])
def test_a_token_outside_the_vocabulary_is_ignored_where_transformers_ignores_it(model, llama, name, outside):
    plain = llama.generate(**padded(ROWS), max_new_tokens=8)
    arguments = {name: [outside, int(plain[0, 7])], "min_new_tokens": 2}
    ours, theirs = both(model, llama, ROWS, arguments)
    assert ours.tolist() == theirs.tolist() != plain.tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {"bad_words_ids": [[999]]},
        {"sequence_bias": [[[VOCABULARY], 1.0]]},
        {"sequence_bias": [[[4, 999], 1.0]]},
        {"forced_eos_token_id": 999},
    ],
    ids=str,
)
def test_a_token_outside_the_vocabulary_gets_transformers_own_error_elsewhere(model, llama, arguments):
    with pytest.raises((ValueError, IndexError)) as theirs:
        llama.generate(**padded(ROWS), max_new_tokens=2, **arguments)
    with pytest.raises(theirs.type) as ours:
        model.generate(**padded(ROWS), max_new_tokens=2, **arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("name", SAMPLED)
def test_sampling_draws_from_transformers_distribution(model, llama, name):
    settings = {**padded(ROWS[:1]), "do_sample": True, "max_new_tokens": 1, **SAMPLED[name]}
    (scores,) = llama.generate(**settings, return_dict_in_generate=True, output_scores=True).scores
    hf.set_seed(0)
    assert_drawn_from(model.generate(**settings, num_return_sequences=600)[:, -1].tolist(), scores[0].softmax(0))


def test_set_seed_makes_sampling_repeatable(model):
    def draw():
        return model.generate(**padded(ROWS), do_sample=True, max_new_tokens=8).tolist()

    hf.set_seed(3)
    first = draw()
    second = draw()
    hf.set_seed(3)
    assert draw() == first != second


def test_keywords_beat_a_given_config_which_beats_the_models(model, monkeypatch):
    monkeypatch.setattr(model.generation_config, "max_new_tokens", 2)
    config = hf.GenerationConfig(max_new_tokens=3)
    batch = padded(ROWS)
    calls = [{}, {"generation_config": config}, {"generation_config": config, "max_new_tokens": 4}]
    assert [model.generate(**batch, **call).shape[1] - 7 for call in calls] == [2, 3, 4]


def test_rows_that_end_apart_are_padded_to_the_last_of_them(model, llama):
    rows = prompts(4, 4, 4, seed=1)
    plain = llama.generate(**padded(rows), max_new_tokens=9, eos_token_id=None)[:, 4:]
    ends = {"eos_token_id": [int(plain[0, 0]), int(plain[1, 3]), int(plain[2, 8])], "max_new_tokens": 30}
    ends["pad_token_id"] = 0
    ours, theirs = both(model, llama, rows, ends)
    assert torch.equal(ours, theirs) and (ours[:, 4:] != 0).sum(1).tolist() == [1, 4, 9] and ours.shape[1] == 4 + 9


def test_a_streamer_gets_the_same_calls(model, llama):
    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    ours = Recorder()
    theirs = Recorder()
    for candidate, streamer in ((model, ours), (llama, theirs)):
        candidate.generate(**padded(ROWS), max_new_tokens=4, streamer=streamer)
    assert ours == theirs and len(ours) == 6


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_reader_of_a_streamer_is_released_when_generation_fails(model):
    streamer = hf.TextIteratorStreamer(TOKENIZER, skip_prompt=True, timeout=120)
    thread = threading.Thread(target=model.generate, kwargs={**padded([[999]]), "streamer": streamer, "max_length": 9})
    thread.start()
    assert "".join(streamer) == ""
    thread.join()


def test_ctrl_c_in_the_middle_leaves_the_model_usable(model, llama):
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate(**padded(ROWS), max_new_tokens=200, stopping_criteria=[interrupt])
    assert torch.equal(*both(model, llama, ROWS, {}))
    assert model._loaded.engine.stats().running == 0


@pytest.mark.parametrize("arguments", [{}, {"num_beams": 2}], ids=["on the device", "in their loop"])
def test_ctrl_c_ends_a_call_in_the_middle_of_a_step_whichever_thread_gets_it(model, llama, arguments, monkeypatch):
    executor = model._loaded.engine.executor
    run_step = executor.forward
    interrupted = threading.Event()
    step_went_on = threading.Event()

    def held_step(step):
        if not step_went_on.is_set():
            time.sleep(0.5)  # for the caller to start waiting
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            interrupted.wait(60)
            step_went_on.set()
        return run_step(step)

    monkeypatch.setattr(executor, "forward", held_step)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate(**padded(ROWS), max_new_tokens=200, **arguments)
        assert not step_went_on.is_set()
    finally:
        interrupted.set()
        signal.signal(signal.SIGINT, handler)
    assert torch.equal(*both(model, llama, ROWS, {}))


def test_a_conversation_goes_on_from_the_returned_cache(model, llama):
    first = model.generate(**padded(ROWS), max_new_tokens=3, return_dict_in_generate=True)
    longer = padded([[*row, 50, 51] for row in first.sequences.tolist()])
    ours = model.generate(**longer, past_key_values=first.past_key_values, max_new_tokens=4)
    assert torch.equal(ours, llama.generate(**longer, max_new_tokens=4))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"output_attentions": True}, "output_attentions"),
        (
            {"generation_config": hf.GenerationConfig(output_attentions=True, return_dict_in_generate=True)},
            "output_attentions",
        ),
        ({"position_ids": torch.arange(1, 8).repeat(2, 1)}, "position_ids"),
        ({"cache_implementation": "quantized"}, "quantized"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, arguments, named):
    with pytest.raises(UnsupportedError, match=named):
        model.generate(**padded(ROWS), **arguments)


@pytest.mark.parametrize("name", ["pixel_values", "max_new_token"])
def test_an_unknown_argument_is_a_value_error_as_in_transformers(model, name):
    with pytest.raises(ValueError, match=name):
        model.generate(**padded(ROWS), **{name: 3})


@pytest.mark.parametrize("beams", [1, 2])
def test_a_call_past_the_limit_is_refused_before_it_starts(model, beams):
    with pytest.raises(InvalidInputError, match="limit of 256"):
        model.generate(**padded(ROWS), max_new_tokens=250, num_beams=beams)
