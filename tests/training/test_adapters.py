"""Adapters that requests choose give what peft gives, whatever else shares the step."""

import copy
import inspect
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import peft.helpers
import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.errors import CheckpointError, InvalidInputError, UnsupportedError
from optimum_tpu.graph.latent import LatentAttention
from optimum_tpu.graph.ops import COLLECTIVES, Op
from optimum_tpu.options import LoadOptions
from tests.graph.test_quantized import rounded
from tests.models import SMALL_LIMITS, logit_error, padded, prompts, reference
from tests.training.loras import adapted, saved, three_adapters, with_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ["attention", "__base__", "all", "closing", "all"]
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
(PREFIX,) = prompts(35, seed=7)  # more than two pages
BATCH = padded([PREFIX + own for own in prompts(1, 1, 1, 4, 2)])
IDS = torch.tensor([PREFIX])


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    return three_adapters(llama, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def theirs(llama, folders):
    return with_peft(llama, folders)


@pytest.fixture(scope="module")
def ours(accelerate, llama, folders):
    return accelerate(llama, lora_adapters=folders)


@pytest.fixture(scope="module")
def roomy(accelerate, llama):
    return accelerate(llama, max_loras=2, max_lora_rank=8)


@pytest.fixture
def empty(roomy):
    yield roomy
    roomy.delete_adapter(roomy._loaded.adapter_names)


def last_logits(model, ids=IDS, **arguments):
    return model(ids, **arguments).logits[:, -1]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("devices", [1, 4], ids=["on_1_device", "on_4_devices"])
def test_a_mixed_batch_with_a_shared_prefix_gives_peft_s_tokens(accelerate, llama, folders, theirs, devices):
    model = accelerate(llama, lora_adapters=folders, tensor_parallel=devices)
    expected = theirs.generate(**BATCH, adapter_names=NAMES, **GREEDY)
    assert len({tuple(row) for row in expected[:, -6:].tolist()}) == len(NAMES)
    for _ in range(2):  # the second time from the prefix cache
        assert torch.equal(model.generate(**BATCH, adapter_names=NAMES, **GREEDY), expected)
    assert model._loaded.engine.stats().prefix_hit_tokens >= 32 * (1 + len(NAMES))


def test_the_prefix_cache_never_crosses_adapters(ours, theirs):
    for name in dict.fromkeys(NAMES):
        assert_close(
            last_logits(ours, adapter_names=[name], logits_to_keep=1), last_logits(theirs, adapter_names=[name])
        )


@pytest.mark.parametrize("search", [{"num_beams": 2}, {"guidance_scale": 2.0}], ids=str)
def test_transformers_own_loops_keep_each_row_s_adapter(ours, theirs, search):
    ids = torch.tensor(prompts(5, 5))
    found = ours.generate(ids, adapter_names=["all", "closing"], **GREEDY, **search)
    for row, name in enumerate(["all", "closing"]):
        theirs.set_adapter(name)
        assert torch.equal(found[row], theirs.generate(ids[row : row + 1], **GREEDY, **search)[0])


def test_adapters_cost_no_collective(accelerate, llama, folders):
    def collectives(**options):
        layers = accelerate(llama, tensor_parallel=4, **options)._loaded.blueprint.parts.layers
        return [node.op for node in layers.find(*COLLECTIVES)]

    assert collectives(lora_adapters=folders) == collectives()


def test_a_model_without_adapters_has_no_trace_of_them(model):
    assert [x.name for x in model._loaded.blueprint.parts.layers.inputs if "weight" not in x.name] == [
        "tokens",
        "positions",
    ]
    with pytest.raises(UnsupportedError, match="max_loras"):
        model.load_adapter(adapted(reference("llama"), target_modules=["q_proj"]))


def test_loading_setting_and_deleting_compile_nothing(empty, llama, folders, theirs):
    assert_close(last_logits(empty), last_logits(llama))
    compilations = empty._loaded.engine.stats().compilations
    empty.load_adapter(folders["all"], "all")
    empty.load_adapter(folders["attention"], adapter_name="attention")
    assert empty.active_adapters() == ["attention"]
    assert_close(last_logits(empty), last_logits(theirs, adapter_names=["attention"]))
    empty.set_adapter("all")
    assert_close(last_logits(empty), last_logits(theirs, adapter_names=["all"]))
    empty.disable_adapters()
    assert_close(last_logits(empty), last_logits(llama))
    empty.enable_adapters()
    with pytest.raises(InvalidInputError, match="room for 2 adapters"):
        empty.load_adapter(folders["closing"], "closing")
    empty.delete_adapter("all")
    assert_close(last_logits(empty), last_logits(llama))
    with pytest.raises(InvalidInputError, match="no adapter named 'all': those that are loaded are attention"):
        empty(IDS, adapter_names=["all"])
    empty.load_adapter(folders["closing"], "closing")  # into the slot of one with a larger rank and more targets
    assert_close(last_logits(empty), last_logits(theirs, adapter_names=["closing"]))
    assert_close(last_logits(empty, adapter_names=["attention"]), last_logits(theirs, adapter_names=["attention"]))
    assert empty._loaded.engine.stats().compilations == compilations


@pytest.mark.parametrize("seed", range(3))
def test_after_any_series_of_changes_each_name_gives_its_latest_adapter(empty, folders, theirs, seed):
    rng = random.Random(seed)
    expected = {name: last_logits(theirs, adapter_names=[name]) for name in NAMES}
    loaded = {}
    for _ in range(12):
        name = rng.choice("xyz")
        if name in loaded and rng.random() < 0.5:
            empty.delete_adapter(name)
            del loaded[name]
        elif name in loaded or len(loaded) < 2:
            loaded[name] = rng.choice(list(folders))
            empty.load_adapter(folders[loaded[name]], name)
        rows = {"__base__": "__base__", **loaded}
        found = last_logits(empty, IDS.repeat(len(rows), 1), adapter_names=list(rows), logits_to_keep=1)
        assert_close(found, torch.cat([expected[source] for source in rows.values()]))


def test_an_adapter_that_is_loaded_again_under_its_name_finds_no_old_prefix(empty, llama):
    for seed in range(2):
        policy = adapted(llama, seed=seed, target_modules=["k_proj", "up_proj"])
        empty.load_adapter(policy, "policy")
        assert_close(last_logits(empty, logits_to_keep=1), last_logits(policy))


def test_a_model_in_memory_gives_its_adapter_as_it_now_is(empty, llama):
    policy = adapted(llama, target_modules=["v_proj"])
    with peft.helpers.rescale_adapter_scale(policy, 0.3):
        empty.load_adapter(policy)
        assert_close(last_logits(empty), last_logits(policy))
    module = copy.deepcopy(llama)
    module.add_adapter(peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    empty.load_adapter(module)
    assert_close(last_logits(empty), last_logits(module))


def test_a_call_that_waits_for_a_change_gets_the_adapter_that_it_sets(empty, llama, monkeypatch):
    policy = adapted(llama, target_modules="all-linear")
    load_adapter = empty._loaded.updater.load_adapter
    with ThreadPoolExecutor(1) as pool:
        calls = []

        def with_a_call_meanwhile(*arguments):
            calls.append(pool.submit(empty.generate, IDS, **GREEDY))
            load_adapter(*arguments)

        monkeypatch.setattr(empty._loaded.updater, "load_adapter", with_a_call_meanwhile)
        empty.load_adapter(policy)
        assert torch.equal(calls[0].result(), policy.generate(IDS, **GREEDY))


def test_keys_that_match_no_module_are_refused(empty, folders, tmp_path):
    shutil.copytree(folders["attention"], tmp_path, dirs_exist_ok=True)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("v_proj", "value"): x.clone() for name, x in load_file(file).items()}, file)
    with pytest.raises(CheckpointError, match=r"self_attn\.value\.lora_A\.weight matches no tensor"):
        empty.load_adapter(tmp_path)
    assert not empty._loaded.adapter_names


def test_what_does_not_fit_is_refused_and_changes_nothing(empty, ours, llama):
    with pytest.raises(InvalidInputError, match=r"rank 9.*max_lora_rank"):
        empty.load_adapter(adapted(llama, r=9, target_modules=["q_proj"]))
    with pytest.raises(CheckpointError, match="another base model"):
        empty.load_adapter(adapted(reference("llama", intermediate_size=32), target_modules=["up_proj"]))
    diverged = adapted(llama, target_modules=["q_proj"])
    next(x for name, x in diverged.named_parameters() if "lora_B" in name).data[0] = torch.nan
    with pytest.raises(CheckpointError, match="not finite"):
        empty.load_adapter(diverged)
    assert not empty._loaded.adapter_names
    for names in (["all", "all"], "all", [None]):
        with pytest.raises(InvalidInputError, match="adapter_names"):
            ours.generate(IDS, adapter_names=names, max_new_tokens=1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, "use_dora"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [4]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj"], "lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
    ids=str,
)
def test_an_adapter_that_can_only_be_merged_is_refused_by_name(empty, llama, tmp_path, settings, cause):
    """`test_merging.py` merges each of these."""
    with pytest.raises(UnsupportedError, match=rf"'odd' cannot be chosen by request.*{cause}.*merges it"):
        empty.load_adapter(saved(llama, tmp_path, **settings), "odd")


def test_an_adapter_of_a_latent_s_projection_is_not_bypassed(accelerate, tmp_path):
    module = reference("deepseek_v3", layers=1, kv_lora_rank=8)
    folder = saved(module, tmp_path, target_modules=["kv_b_proj"])
    model = accelerate(module, lora_adapters={"up": folder})
    model.set_adapter("up")
    assert logit_error(model, with_peft(module, {"up": folder})) < 1e-4

    spare = accelerate(module, max_loras=1)
    assert {type(x.settings) for x in spare._loaded.blueprint.parts.layers.find(Op.MIX)} == {LatentAttention}
    with pytest.raises(InvalidInputError, match=r"kv_b_proj.*lora_adapters"):
        spare.load_adapter(folder)


@pytest.mark.parametrize(("quantize", "devices"), [("int8", 1), ("int4", 4)])
def test_an_adapter_changes_a_quantized_base_as_it_does_the_rounded_weights(
    accelerate, llama, folders, quantize, devices
):
    model = accelerate(llama, quantize=quantize, lora_adapters=folders, tensor_parallel=devices)
    products = model._loaded.blueprint.parts.layers.find(Op.QUANTIZED_LINEAR)
    assert len(products) == 4 * llama.config.num_hidden_layers
    model.set_adapter("all")
    assert logit_error(model, with_peft(rounded(copy.deepcopy(llama), quantize), {"all": folders["all"]})) < 1e-4


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("gpt2", "all-linear"),
        ("phi3", "all-linear"),
        ("qwen3_5_text", "all-linear"),
        ("gemma3", "all-linear"),
        ("qwen3_moe", ["q_proj", "o_proj"]),
    ],
)
def test_other_kinds_of_layer_sharded(accelerate, tmp_path, model_type, targets):
    module = reference(model_type)
    folder = saved(module, tmp_path, target_modules=targets)
    model = accelerate(module, lora_adapters={"a": folder}, tensor_parallel=4)
    model.set_adapter("a")
    assert logit_error(model, with_peft(module, {"a": folder})) < 1e-4


def test_peft_is_told_the_way(model, folders):
    with pytest.raises(UnsupportedError, match="lora_adapters"):
        peft.PeftModel.from_pretrained(model, folders["all"])
    assert "generate" in dict(inspect.getmembers(model))


def test_a_checkpoint_takes_adapters_as_the_flag_spells_them(runtime, llama, folders, theirs, tmp_path):
    llama.save_pretrained(tmp_path)
    flag = f" sql = {folders['all']}, {folders['closing']},"
    model = AutoModelForCausalLM.from_pretrained(tmp_path, runtime=runtime, lora_adapters=flag, **SMALL_LIMITS)
    assert model._loaded.adapter_names == ("sql", folders["closing"])
    assert_close(last_logits(model, adapter_names=["sql"]), last_logits(theirs, adapter_names=["all"]))
    with pytest.raises(CheckpointError, match="is no adapter"):
        model.load_adapter(tmp_path)


def test_the_flag_takes_revisions_and_refuses_a_name_twice():
    sources = LoadOptions(lora_adapters="org/a@v1,b=org/b@main").adapter_sources
    assert sources == [("org/a", "org/a", "v1"), ("b", "org/b", "main")]
    for flag in ("a=x,a=y", "__base__=x", "a=", "=x"):
        with pytest.raises(InvalidInputError, match="adapter"):
            LoadOptions(lora_adapters=flag)
