"""Ours = the reference, batched = solo, sharded = whole."""

import pytest
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM
from tests.models import REAL_MODELS, logit_error, padded, prompts, reference

GREEDY = {"do_sample": False, "max_new_tokens": 12}


def test_logits_equal_the_reference(model, llama, rounding):
    assert logit_error(model, llama) < rounding


def test_each_row_of_a_left_padded_batch_equals_its_solo_run(model, llama):
    rows = prompts(1, 5, 17)
    rows[2][4] = 2  # a real EOS, which is also the padding
    batch = model.generate(**padded(rows, pad=2), pad_token_id=2, **GREEDY)
    for row, result in zip(rows, batch):
        solo = llama.generate(**padded([row]), **GREEDY)[0]
        assert result[17 - len(row) :][: len(solo)].tolist() == solo.tolist()


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_sharded_equals_whole_when_nothing_divides(accelerate, devices, rounding):
    sizes = {"hidden_size": 112, "num_attention_heads": 14, "head_dim": 8, "intermediate_size": 99, "vocab_size": 1003}
    module = reference("llama", **sizes)
    model = accelerate(module, tensor_parallel=devices)
    batch = padded(prompts(4, 11))
    assert logit_error(model, module) < rounding
    assert torch.equal(model.generate(**batch, **GREEDY), module.generate(**batch, **GREEDY))


def real_model_matches(model_id, runtime, devices):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    module = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    options = {"runtime": runtime, "tensor_parallel": devices, "max_step_tokens": 16, "max_total_tokens": 128}
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype="float32", max_batch_size=2, **options)
    short = "The capital of France is"
    long = "It was the best of times, it was the worst of times, " * 2 + "it was"
    for texts in ([short], [short, long]):
        batch = tokenizer(texts, return_tensors="pt", padding=True)
        assert torch.equal(model.generate(**batch, **GREEDY), module.generate(**batch, **GREEDY))
    assert batch["input_ids"].shape[1] > options["max_step_tokens"]


@pytest.mark.optimized
@pytest.mark.parametrize(
    "model_id", [REAL_MODELS[0], *(pytest.param(x, marks=pytest.mark.long) for x in REAL_MODELS[1:])]
)
def test_a_real_model_gives_transformers_tokens(model_id, runtime):
    real_model_matches(model_id, runtime, 1)


@pytest.mark.long
@pytest.mark.optimized
@pytest.mark.parametrize("devices", [2, 4, 8])
@pytest.mark.parametrize("model_id", REAL_MODELS)
def test_a_real_model_gives_transformers_tokens_when_sharded(model_id, runtime, need_devices, devices):
    need_devices(devices)
    real_model_matches(model_id, runtime, devices)
