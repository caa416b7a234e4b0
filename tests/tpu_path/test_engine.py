"""The whole engine on its TPU path gives transformers' tokens: its kernel, its writes by page and its padding."""

import pytest
import torch

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.engine.limits import Pace
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.kernels.attention import tpu as tpu_attention
from optimum_tpu.kernels.attention import tpu_flat
from tests.engine.running import engine_of, tokens_of
from tests.engine.toy import Oracle
from tests.models import logit_error, padded, prompts, reference
from tests.training.loras import adapted

pytestmark = pytest.mark.usefixtures("on_a_tpu")
LIMITS = {"max_step_tokens": 32, "max_batch_size": 4, "max_total_tokens": 160, "cache_tokens": 1024}


def load(module, launches, **options):
    """Every tuned kernel must pass its check, or the portable path would answer for it."""
    model = AutoModelForCausalLM.from_model(module, runtime="jax", **LIMITS | options)
    verdicts = model._loaded.blueprint.verdicts
    assert verdicts and not any(verdict.problem for verdict in verdicts)
    assert not any(launch.races_found for launch in launches)
    launches.clear()
    return model


def greedy(module, prompt, new):
    return module.generate(**padded([prompt]), max_new_tokens=new, eos_token_id=None)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("devices", [1, 2])
def test_a_batch_that_is_prefilled_in_chunks_and_decodes_into_a_new_page(llama, launches, devices):
    model, rows = load(llama, launches, tensor_parallel=devices), prompts(3, 126, 21)
    assert engine_of(model).limits.page_size == 128
    assert tokens_of(model, [Request(row, 5) for row in rows]) == [greedy(llama, row, 5) for row in rows]
    assert launches


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_embeddings_and_hidden_states_in_one_step(launches):
    module = reference("llama", layers=1)
    model = load(module, launches, tensor_parallel=2, max_step_tokens=16, max_total_tokens=32, max_loras=1)
    policy = adapted(module, target_modules="all-linear")
    model.load_adapter(policy, "policy")
    arguments = {"inputs_embeds": torch.randn(2, 5, 64), "output_hidden_states": True}
    ours = model(**arguments, adapter_names=["__base__", "policy"])
    theirs = policy(**arguments, adapter_names=["__base__", "default"])
    torch.testing.assert_close(
        (ours.logits, ours.hidden_states), (theirs.logits, theirs.hidden_states), atol=1e-4, rtol=0
    )
    assert launches


def test_sampled_rows_that_end_at_different_steps_of_one_launch(llama, launches):
    model, rows, repeats = load(llama, launches, tensor_parallel=2), prompts(3, 5, 4), []
    engine_of(model).on_step = lambda report: repeats.append(report.repeats)
    only_the_best = Sampling(temperature=1.0, top_k=1)
    requests = [Request(row, new, only_the_best) for row, new in zip(rows, (2, 6, 4))]
    assert tokens_of(model, requests) == [greedy(llama, x.prompt, x.max_new_tokens) for x in requests]
    engine_of(model).close()
    assert repeats == [1, 5] and launches


@pytest.mark.parametrize(("model_type", "devices"), [("llama", 1), ("gpt_oss", 2), ("qwen3_5_text", 1)])
def test_steps_that_verify_drafts_across_the_end_of_a_page(model_type, devices, launches, monkeypatch):
    """Two rows' drafts are more tokens than are written one by one."""
    monkeypatch.setattr(Pace, "seconds", lambda *_: 1.0)
    module, rows = reference(model_type), prompts(121, 3)
    model = load(module, launches, tensor_parallel=devices, max_batch_size=20, max_step_tokens=64, speculate=9)
    texts = {len(row): row + greedy(module, row, 16) for row in rows}
    drafter = Oracle(lambda x, count: texts[len(x.request.prompt)][len(x.tokens) :][:count], {10, 129}.__contains__)
    requests = [Request(row, 16, speculation=Speculation(drafter, 9)) for row in rows]
    assert tokens_of(model, requests) == [texts[len(row)][len(row) :] for row in rows]
    stats = engine_of(model).stats()
    assert 10 < stats.accepted_tokens < stats.drafted_tokens and launches


def test_steps_with_drafts_that_repeat_on_the_chips(launches, monkeypatch):
    monkeypatch.setattr(Pace, "seconds", lambda *_: 0.008)
    module, (row,) = reference("llama"), prompts(119)
    model = load(module, launches, tensor_parallel=2, speculate=3)
    text = row + greedy(module, row, 18)
    drafter = Oracle(lambda x, count: text[len(x.tokens) :][:count], {126}.__contains__)
    reports = []
    engine_of(model).on_step = reports.append
    assert tokens_of(model, [Request(row, 18, speculation=Speculation(drafter, 3))]) == [text[len(row) :]]
    stats = engine_of(model).stats()
    assert 8 < stats.accepted_tokens < stats.drafted_tokens and launches
    assert any(report.repeats == 3 for report in reports)


def test_a_large_step_of_decodes_and_prompts_and_then_a_cached_prefix(launches):
    module = reference("llama", layers=1, max_position_embeddings=512)
    model = load(module, launches, tensor_parallel=1, max_step_tokens=272, max_total_tokens=400, cache_tokens=2048)
    rows = prompts(2, 5, 330, 250)
    assert tokens_of(model, [Request(row, 3) for row in rows]) == [greedy(module, row, 3) for row in rows]
    again = [*rows[2][:300], 7]
    assert tokens_of(model, [Request(again, 2)]) == [greedy(module, again, 2)]
    assert engine_of(model).stats().prefix_hit_tokens == 256 and launches


@pytest.mark.parametrize(("model_type", "devices"), [("gemma2", 1), ("mixtral", 2)])
def test_logits_with_a_window_and_a_cap_or_with_experts(model_type, devices, launches):
    """Padding comes out of the kernel as NaN, which must reach no real token through the experts."""
    module = reference(model_type)
    model = load(module, launches, tensor_parallel=devices, max_step_tokens=16, max_total_tokens=32)
    assert logit_error(model, module, steps=2) < 1e-5 and launches


@pytest.mark.parametrize(
    ("model_type", "settings", "length", "devices", "kernel"),
    [
        ("gemma3_text", {"head_dim": 256}, 140, 1, tpu_flat),
        ("gpt_oss", {}, 140, 2, tpu_flat),
        ("llama4_text", {"attention_chunk_size": 256}, 266, 1, tpu_attention),
        ("deepseek_v3", {}, 140, 2, tpu_flat),
    ],
    ids=["wide heads", "sinks", "chunks", "a latent"],
)
def test_a_prompt_that_outgrows_its_window_or_chunk(model_type, settings, length, devices, kernel, launches):
    """The steps are long enough for a latent's keys to be expanded, while its decodes are absorbed."""
    module = reference(model_type, max_position_embeddings=512, **settings)
    model = load(module, launches, tensor_parallel=devices, max_step_tokens=64, max_total_tokens=length + 3)
    assert model._loaded.blueprint.attention_paths == [kernel.NAME]
    rows = prompts(5, length)
    assert tokens_of(model, [Request(row, 3) for row in rows]) == [greedy(module, row, 3) for row in rows]
    assert launches


@pytest.mark.parametrize(("devices", "kernel"), [(1, tpu_attention), (2, tpu_flat)], ids=["two heads", "one head"])
def test_an_8_bit_cache_gives_the_portable_path_s_logits(devices, kernel, launches):
    """With one layer, both paths round the very same keys."""
    module, ids = reference("llama", layers=1, head_dim=128), padded(prompts(14))["input_ids"]
    options = {"tensor_parallel": devices, "cache_dtype": "fp8_e4m3fn", "max_step_tokens": 16, "max_total_tokens": 32}
    model = load(module, launches, **options)
    assert model._loaded.blueprint.attention_paths == [kernel.NAME]
    portable = AutoModelForCausalLM.from_model(module, runtime="jax", kernels="portable", **LIMITS | options)
    torch.testing.assert_close(model(ids).logits, portable(ids).logits, atol=1e-4, rtol=0)
    assert launches


def test_a_hybrid_whose_recurrence_meets_the_kernels_padding(launches):
    module = reference("qwen3_5_text", layer_types=["full_attention", "linear_attention"])
    model, rows = load(module, launches, tensor_parallel=2, max_step_tokens=16), prompts(3, 21, 1)
    assert tokens_of(model, [Request(row, 4) for row in rows]) == [greedy(module, row, 4) for row in rows]
    assert launches


def test_bfloat16_is_as_close_to_float32_as_transformers_own(llama, launches):
    ids = padded(prompts(30))["input_ids"]
    exact, theirs = llama(ids).logits, reference("llama").to(torch.bfloat16)(ids).logits
    ours = load(llama, launches, tensor_parallel=1, dtype="bfloat16", max_total_tokens=32)(ids).logits
    assert 0 < (ours - exact).square().mean() < 1.5 * (theirs - exact).square().mean() and launches
