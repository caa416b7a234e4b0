"""After an update the model is what a fresh load of the new weights would be, and no request sees two versions."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import jax
import pytest
import torch
from safetensors.torch import load_file

from optimum_tpu.engine import pause
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.errors import DeviceError, InvalidInputError, UnsupportedError
from optimum_tpu.loading import updates
from tests.checkpoint.quantized.folders import load
from tests.checkpoint.quantized.test_fp8 import by_transformers
from tests.models import logit_error, prompts, reference
from tests.training.loras import adapted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
(PROMPT,) = prompts(37)
IDS = torch.tensor([PROMPT])
SAMPLED = Request(PROMPT, 12, Sampling(temperature=1.0, seed=3), logprobs=0)
GREEDY = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


@pytest.fixture(scope="module")
def newer():
    return reference("llama", seed=1)


@pytest.fixture(scope="module")
def changing(accelerate, llama):
    return accelerate(llama)


@pytest.fixture
def ours(changing, llama):
    changing.update_weights(llama)
    return changing


def scored(updates):
    return [token for update in updates for token in update.scored_tokens()]


def reply(model):
    """Tokens and logprobs."""
    return scored(model._loaded.engine.stream([SAMPLED]))


def assert_same_reply(first, second):
    assert [token.id for token in first] == [token.id for token in second]
    assert [token.logprob for token in first] == pytest.approx([token.logprob for token in second], abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        pytest.param("llama", {"tensor_parallel": 4, "quantize": "int4"}, id="int4_on_4_devices"),
        pytest.param("qwen3_5_text", {"tensor_parallel": 4}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", {"tensor_parallel": 2, "quantize": "int8"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_with_a_warm_prefix_cache_an_update_equals_a_fresh_load(accelerate, model_type, options):
    model = accelerate(reference(model_type), **options)
    before = reply(model)
    assert_same_reply(reply(model), before)
    assert model._loaded.engine.stats().prefix_hit_tokens
    compilations = model._loaded.engine.stats().compilations
    for seed in (1, 2):  # not only the first load is laid out right
        module = reference(model_type, seed=seed)
        assert model.load_state_dict(module.state_dict()) == ([], [])
        after = reply(model)
        assert after == reply(accelerate(module, **options)) != before
    assert model._loaded.engine.stats().compilations == compilations


def test_requests_in_flight_end_on_the_old_weights_and_later_ones_start_on_the_new(ours, accelerate, llama, newer):
    old, new = reply(accelerate(llama)), reply(accelerate(newer))
    engine = ours._loaded.engine
    early, late, may_go_on = SimpleQueue(), SimpleQueue(), threading.Event()

    def until_the_end(queue):
        while not (update := queue.get(timeout=60)).finish:
            yield update
        yield update

    engine.submit([SAMPLED], lambda update: (early.put(update), may_go_on.wait(60)))
    first = early.get(timeout=60)
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(ours.update_weights, newer)
        while not engine.stats().waiting:  # the update has its place in the queue
            assert not updating.done()
        engine.submit([SAMPLED], late.put)
        engine.cancel(engine.submit([SAMPLED], lambda _: None))
        may_go_on.set()
        updating.result()
    assert_same_reply(scored([first, *until_the_end(early)]), old)
    assert_same_reply(scored(until_the_end(late)), new)
    assert_same_reply(reply(ours), new)
    assert engine.stats().used_pages == 0


def test_an_update_waits_for_a_search_of_many_forward_passes(ours, llama, newer):
    with ThreadPoolExecutor(1) as pool:
        updating = []

        def start_the_update(_, scores):
            if not updating:
                updating.append(pool.submit(ours.update_weights, newer))
                while not ours._calls._is_changing:
                    pass
            return scores

        found = ours.generate(IDS, num_beams=2, logits_processor=[start_the_update], **GREEDY)
        updating[0].result()
    assert torch.equal(found, llama.generate(IDS, num_beams=2, **GREEDY))
    assert torch.equal(ours.generate(IDS, **GREEDY), newer.generate(IDS, **GREEDY))


def test_an_update_from_inside_a_search_is_refused_and_does_not_hang(ours, newer):
    with pytest.raises(UnsupportedError, match="inside `generate"):
        ours.generate(IDS, logits_processor=[lambda *_: ours.update_weights(newer)], **GREEDY)


@pytest.mark.long
def test_memory_is_flat_over_100_updates(ours, llama, newer, runtime):
    if runtime != "jax":
        pytest.skip("only JAX lists its arrays")

    def held_after(rounds):
        for index in range(rounds):
            ours.update_weights(newer if index % 2 else llama)
            ours._loaded.engine.complete([Request(PROMPT[:3], 1)])
        gc.collect()
        tensors = sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta)
        return sum(array.nbytes for array in jax.live_arrays()), tensors

    assert held_after(2) == held_after(100)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda x: x.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda x: x.update({"model.nrom.weight": torch.ones(64)}), "no tensor named model.nrom.weight"),
        (lambda x: x.update({"model.norm.weight": torch.ones(63)}), r"model.norm.weight is \[63\]"),
        (lambda x: x.update({"model.norm.weight": torch.ones(64, device="meta")}), "model.norm.weight is offloaded"),
        (lambda x: x.update({"model.norm.weight": [1.0] * 64}), "model.norm.weight is a list"),
    ],
)
def test_a_wrong_name_or_shape_is_refused_before_anything_changes(ours, llama, newer, edit, named):
    tensors = newer.state_dict()
    edit(tensors)
    with pytest.raises(InvalidInputError, match=named):
        ours.load_state_dict(tensors)
    assert logit_error(ours, llama) < 1e-4


def test_some_weights_alone(ours, llama, newer):
    last_layer = {name: x for name, x in newer.state_dict().items() if ".layers.1." in name}
    mixed = reference("llama")
    expected = mixed.load_state_dict(last_layer, strict=False)
    assert set(ours.load_state_dict(last_layer, strict=False).missing_keys) == set(expected.missing_keys)
    assert logit_error(ours, mixed) < 1e-4
    with pytest.raises(InvalidInputError, match=r"q_proj.weight is fused with .*k_proj.*v_proj"):
        ours.load_state_dict({name: x for name, x in last_layer.items() if "q_proj" in name}, strict=False)
    with pytest.raises(InvalidInputError, match="no tensor named policy"):
        ours.load_state_dict({f"policy.{name}": x for name, x in last_layer.items()}, strict=False)


def test_tensors_under_the_checkpoint_s_names(accelerate, tmp_path):
    model = accelerate(reference("mixtral", layers=1))
    module = reference("mixtral", layers=1, seed=1)
    module.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert any(name.endswith("experts.0.w1.weight") for name in tensors)
    model.load_state_dict(tensors)
    assert logit_error(model, module) < 1e-4
    del tensors["model.layers.0.block_sparse_moe.experts.1.w2.weight"]
    with pytest.raises(InvalidInputError, match="down_proj"):
        model.load_state_dict(tensors)


def test_tied_weights_may_be_given_once_but_not_differ(accelerate):
    model = accelerate(reference("llama", layers=1, tie_word_embeddings=True))
    module = reference("llama", layers=1, seed=1, tie_word_embeddings=True)
    model.load_state_dict(dict(module.named_parameters()))
    assert logit_error(model, module) < 1e-4
    with pytest.raises(InvalidInputError, match="to which it is tied"):
        model.load_state_dict(module.state_dict() | {"lm_head.weight": module.lm_head.weight + 1})


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": PROMPT[:3]},
    ],
    ids=str,
)
def test_a_peft_model_is_merged_on_its_way_and_left_as_it_was(ours, newer, settings):
    policy = adapted(newer, **settings)
    before = {name: x.clone() for name, x in policy.state_dict().items()}
    ours.update_weights(policy)
    torch.testing.assert_close(ours(IDS).logits, policy(IDS).logits, atol=2e-4, rtol=0)
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)
    with policy.disable_adapter():
        ours.update_weights(policy)
    assert logit_error(ours, newer) < 1e-4


def test_a_model_that_was_made_from_a_peft_model_takes_the_same_kind(accelerate, llama, newer):
    model = accelerate(adapted(llama, target_modules=["q_proj"]))
    policy = adapted(newer, seed=1, target_modules=["q_proj"])
    model.update_weights(policy)
    with policy.disable_adapter(), pytest.raises(InvalidInputError, match="from the base model"):
        model.update_weights(policy)
    policy.merge_adapter()
    for other in (policy, llama):
        with pytest.raises(InvalidInputError, match="from the base model"):
            model.update_weights(other)
    assert logit_error(model, policy) < 1e-4


def test_what_peft_cannot_merge_changes_nothing(ours, llama, newer):
    with pytest.raises(InvalidInputError, match=r"peft cannot merge .*up_proj"):
        ours.update_weights(adapted(newer, target_modules=["up_proj"], lora_bias=True))
    assert logit_error(ours, llama) < 1e-4


@pytest.mark.parametrize("has_begun", [False, True])
def test_ctrl_c_withdraws_an_update_or_waits_for_its_end(ours, llama, newer, monkeypatch, has_begun):
    may_go_on, began = threading.Event(), threading.Event()
    place_weight = updates.place_weight

    def interrupted(_):
        began.wait(60)
        threading.Timer(0.1, may_go_on.set).start()
        raise KeyboardInterrupt

    def hold():
        began.set()
        may_go_on.wait(60)

    if not has_begun:
        ours._loaded.engine.submit([Request(PROMPT, 2)], lambda _: hold())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pause, "next_item", interrupted)
        patch.setattr(updates, "place_weight", lambda *arguments: hold() or place_weight(*arguments))
        ours.update_weights(newer)
    assert may_go_on.is_set() or not has_begun
    assert logit_error(ours, newer if has_begun else llama) < 1e-4


def test_adapters_stay_on_new_base_weights(accelerate, llama, newer):
    model = accelerate(llama, max_loras=1)
    model.load_adapter(adapted(llama, target_modules=["q_proj", "down_proj"]))
    model.update_weights(newer)
    assert logit_error(model, adapted(newer, target_modules=["q_proj", "down_proj"])) < 1e-4


def test_a_quantized_checkpoint_takes_its_own_format_alone_and_adapters(runtime, need_devices, tmp_path):
    need_devices(2)
    plain = {}
    for seed in (0, 1):
        reference("llama", layers=1, seed=seed).save_pretrained(tmp_path / str(seed))
        plain[seed] = by_transformers(tmp_path / str(seed), (16, 16))
    model = load(tmp_path / "0", runtime, max_loras=1, tensor_parallel=2)
    with pytest.raises(InvalidInputError, match=r"held as fp8.*dequantize=True"):
        model.update_weights(plain[1])
    model.load_state_dict(load_file(tmp_path / "1/model.safetensors"))
    assert logit_error(model, plain[1]) < 1e-4
    policy = adapted(plain[1], target_modules="all-linear")
    model.load_adapter(policy)
    assert logit_error(model, policy) < 1e-4


def test_an_update_that_fails_halfway_closes_the_model(accelerate, llama, newer, monkeypatch):
    model = accelerate(llama)

    def fail(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(updates, "place_weight", fail)
    with pytest.raises(DeviceError, match="load the model again"):
        model.update_weights(newer)
    with pytest.raises(DeviceError, match="closed"):
        model(IDS)
