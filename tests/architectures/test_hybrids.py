"""Models with recurrent layers get all that the engine does for attention, with transformers' results."""

import re

import pytest
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.arithmetic import round_down
from optimum_tpu.engine.request import Request
from optimum_tpu.graph.ops import PRODUCTS, Op
from tests.architectures.families import HYBRIDS
from tests.engine.running import decode_error, engine_of, tokens_of, updates_of
from tests.models import SMALL_LIMITS, logit_error, padded, prompts, reference, small_config

pytestmark = pytest.mark.filterwarnings("ignore")
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def greedy(module, prompt, new, **arguments):
    """transformers' new tokens, without its cache."""
    ids = module.generate(**padded([prompt]), max_new_tokens=new, use_cache=False, **GREEDY | arguments)
    return ids[0, len(prompt) :].tolist()


@pytest.fixture(scope="module", params=["qwen3_5_text", "mamba2"], ids=["a hybrid", "no attention"])
def module(request):
    return reference(request.param)


@pytest.fixture(scope="module")
def cramped(accelerate, module):
    """Its whole cache is one sequence's worth."""
    return accelerate(module, cache_tokens=64, max_total_tokens=64, max_step_tokens=4)


def test_chunked_prompts_and_the_forward_pass_with_a_cache(cramped, module, rounding):
    assert logit_error(cramped, module) < rounding


def test_decoding(cramped, module, rounding):
    assert decode_error(cramped, module) < rounding


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_compiled_step_copies_no_pool_of_states(cramped, runtime, tokens):
    if runtime != "jax":
        pytest.skip("reads what JAX compiled")
    blueprint = cramped._loaded.blueprint
    text = blueprint.runtime.compile(blueprint.stages.build("layers", tokens).graph).as_text()
    pool = rf"= f32\[{blueprint.limits.state_slots + 1},\d+,\d+\]\S* "
    assert re.search(pool + r"parameter\(", text) and not re.search(pool + r"copy\(", text)


def test_a_first_chunk_of_one_token_starts_from_zero_whoever_had_its_slot(cramped, module):
    slots = engine_of(cramped).limits.state_slots
    tokens_of(cramped, [Request(row, 2) for row in prompts(*[17] * slots, seed=2)])  # each leaves a snapshot
    rows = prompts(1, 1, 1, seed=3)
    assert tokens_of(cramped, [Request(row, 4) for row in rows]) == [greedy(module, row, 4) for row in rows]


def test_a_prefix_hit_goes_on_from_the_state_of_that_very_prefix(cramped, module):
    prefix, *endings = prompts(20, 18, 18, 18, seed=4)
    hits = []
    for ending in endings:
        before = engine_of(cramped).stats().prefix_hit_tokens
        assert tokens_of(cramped, [Request(prefix + ending, 4)]) == [greedy(module, prefix + ending, 4)]
        hits.append(engine_of(cramped).stats().prefix_hit_tokens - before)
    shared = round_down(len(prefix), engine_of(cramped).limits.page_size)
    assert hits == [0, shared, shared]


def test_a_preempted_request_gives_its_slot_up_and_gets_its_state_back(cramped, module):
    engine, rows = engine_of(cramped), prompts(14, 15, 9, 30, seed=5)
    before, scheduler, slots_beyond_the_running = engine.stats().preemptions, engine._scheduler, []
    pool = scheduler.cache.slots.pool
    on_step = engine.on_step
    engine.on_step = lambda _: slots_beyond_the_running.append(sum(pool.holders) - len(scheduler.running))
    replies = tokens_of(cramped, [Request(row, 20) for row in rows])
    engine.on_step = on_step
    assert replies == [greedy(module, row, 20) for row in rows]
    assert engine.stats().preemptions > before and set(slots_beyond_the_running) == {0}


def test_beams(cramped, module):
    (row,) = prompts(13, seed=6)
    assert greedy(module, row, 6, num_beams=3) == (
        cramped.generate(**padded([row]), max_new_tokens=6, num_beams=3, **GREEDY)[0, len(row) :].tolist()
    )


@pytest.mark.long
def test_several_sequences_for_one_prompt(cramped, module):
    (row,) = prompts(19, seed=7)
    only_the_best = GREEDY | {"do_sample": True, "top_k": 1}
    ids = cramped.generate(**padded([row]), max_new_tokens=4, num_return_sequences=3, **only_the_best)
    assert ids[:, len(row) :].tolist() == [greedy(module, row, 4)] * 3


def test_prompt_logprobs(cramped, module, rounding):
    (row,) = prompts(22, seed=8)
    tokens_of(cramped, [Request(row, 1)])  # a snapshot, which has no logprobs to give
    ((update,),) = updates_of(cramped, [Request(row, 0, prompt_logprobs=True)])
    logprobs = module(torch.tensor([row]), use_cache=False).logits[0].log_softmax(1)
    expected = logprobs[range(len(row) - 1), row[1:]].tolist()
    assert [token.logprob for token in update.prompt[1:]] == pytest.approx(expected, abs=10 * rounding)


@pytest.mark.parametrize(
    ("model_type", "devices"),
    [("kimi_linear", 4), *(pytest.param(x, 3, marks=pytest.mark.long) for x in ("granitemoehybrid", "mamba", "bloom"))],
)
def test_sharded_also_where_the_heads_do_not_divide(accelerate, runtime, rounding, model_type, devices):
    if runtime != "jax" and devices == 3:
        pytest.skip("torch_xla takes only a number of devices that divides its own")
    module = reference(model_type)
    model = accelerate(module, tensor_parallel=devices, max_step_tokens=4)
    assert logit_error(model, module, lengths=(5, 7), steps=2) < rounding


@pytest.mark.long
def test_int8_equals_transformers_on_rounded_projections(accelerate, rounding):
    module = reference("qwen3_5_text")
    model = accelerate(module, tensor_parallel=2, quantize="int8", max_step_tokens=4)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.abs().amax(-1, keepdim=True) / 127
            layer.weight.copy_((layer.weight / scale).round() * scale)
    assert logit_error(model, module, lengths=(5, 7), steps=2) < rounding
    assert {x.op for x in model._loaded.blueprint.parts.layers.find(*PRODUCTS)} == {Op.QUANTIZED_LINEAR}


@pytest.mark.long
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_saved_checkpoint_gives_transformers_tokens_on_four_devices(runtime, need_devices, tmp_path, family):
    need_devices(4)
    module, rows = reference(HYBRIDS[family][0]), prompts(3, 21)
    module.save_pretrained(tmp_path)
    limits = SMALL_LIMITS | {"tensor_parallel": 4, "max_step_tokens": 4}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, runtime=runtime, **limits)
    ids = model.generate(**padded(rows), max_new_tokens=8, **GREEDY)
    assert ids[:, -8:].tolist() == [greedy(module, row, 8) for row in rows]


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h", "mamba"])
def test_random_weights_from_a_config_give_finite_logits(runtime, model_type):
    model = AutoModelForCausalLM.from_config(small_config(model_type), runtime=runtime, **SMALL_LIMITS)
    logits = model(torch.tensor(prompts(8))).logits
    assert logits.isfinite().all() and logits.std() > 0


@pytest.mark.long
@pytest.mark.optimized
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "kimi_linear", "nemotron_h", "jamba", "lfm2"])
def test_after_4096_tokens_bfloat16_is_about_as_close_to_float32_as_transformers_own(accelerate, tmp_path, model_type):
    """The first 4,032 tokens run in chunks, and the last 64 one by one."""
    sizes = {"linear_key_head_dim": 32} if model_type == "qwen3_5_text" else {}  # that a GPU's kernels serve
    reference(model_type, max_position_embeddings=8192, **sizes).save_pretrained(tmp_path)
    exact, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).requires_grad_(False)
        for dtype in (torch.float32, torch.bfloat16)
    )
    model = accelerate(exact, dtype="bfloat16", max_step_tokens=64, max_total_tokens=4200)
    (row,) = prompts(4032)
    (updates,) = updates_of(model, [Request(row, 128, drawn_logits=True)])
    ours = torch.stack([torch.tensor(logits) for update in updates for logits in update.logits])[64:]
    ids = torch.tensor([row + [token for update in updates for token in update.tokens]])
    wanted, theirs = (x(ids, use_cache=False).logits[0, -65:-1].float() for x in (exact, rounded))

    # The median over the tokens, since a near tie between two experts now and then changes one token's logits wholly.
    our_error, their_error = ((x - wanted).square().mean(1).sqrt().median() for x in (ours, theirs))
    print(f"{model_type}: {our_error / their_error:.2f} times transformers' error")
    assert 0 < our_error < 1.5 * their_error
