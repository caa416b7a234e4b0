"""The 8-bit cache equals transformers with its keys and values rounded, by the checkpoint's scales if it has any."""

import sys
import threading
from math import inf, nan
from pydoc_data.topics import topics

import jax.numpy as jnp
import pytest
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM, CheckpointError, DeviceError, InvalidInputError, UnsupportedError
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.state import find_states
from optimum_tpu.kernels.dtypes import stored
from optimum_tpu.loading import load as loading
from optimum_tpu.loading import memory
from optimum_tpu.options import LoadOptions
from tests.architectures.census import LENGTHS, LIMITS, ONE_BUCKET
from tests.engine.running import decode_error
from tests.loading.test_load import edit_config, edit_tensors
from tests.models import REAL_MODELS, logit_error, prompts, reference
from tests.runtimes.hosts.threads import on_each, three_hosts

E4M3 = {"cache_dtype": "fp8_e4m3fn"}
SCHEME = {"num_bits": 8, "type": "float", "dynamic": False}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": SCHEME}
MODELOPT = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_scheme": SCHEME}
AUTO_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
IDS = torch.tensor(prompts(12))


@pytest.fixture
def load(runtime, need_devices, monkeypatch):
    monkeypatch.setattr(memory, "_DEFAULTS", ONE_BUCKET)

    def load(folder, devices=1, **options):
        need_devices(devices)
        return AutoModelForCausalLM.from_pretrained(
            folder, runtime=runtime, tensor_parallel=devices, **LIMITS | options
        )

    return load


@pytest.fixture
def round_cache(monkeypatch, runtime):
    """Has a reference round its keys and values from here on. `scales` has a pair for each layer."""
    on_the_way = torch.float16 if runtime == "torch_xla" else torch.float32  # its older XLA rounds twice

    def patch(module, scales=None, dtype=torch.float8_e4m3fn):
        code = sys.modules[type(module).__module__]
        attend = code.eager_attention_forward
        largest = torch.finfo(dtype).max

        def rounded(x, scale):
            return (x / scale).clamp(-largest, largest).to(on_the_way).to(dtype).float() * scale

        def attend_to_rounded(layer, q, k, v, *arguments, **keywords):
            key_scale, value_scale = scales[layer.layer_idx] if scales else (1, 1)
            return attend(layer, q, rounded(k, key_scale), rounded(v, value_scale), *arguments, **keywords)

        monkeypatch.setattr(code, "eager_attention_forward", attend_to_rounded)

    return patch


def save(module, folder, settings=None, scales=(), names=("k_scale", "v_scale")):
    module.save_pretrained(folder)
    tensors = {
        f"model.layers.{layer}.self_attn.{name}": torch.as_tensor(scale).clone()
        for layer, pair in enumerate(scales)
        for name, scale in zip(names, pair)
    }
    edit_tensors(folder, lambda saved: saved.update(tensors))
    if settings:
        edit_config(folder, quantization_config=settings)
    return folder


def out_of_range(model_type, **overrides):
    """Returns a model whose first head's keys saturate and values vanish, and the reverse in its second; and scales."""
    module = reference(model_type, num_hidden_layers=1, **overrides)
    attention = module.model.layers[0].self_attn
    gains = torch.tensor([4096, 1 / 4096]).view(2, 1, 1)
    attention.q_proj.weight.view(2, -1, 64).div_(gains)
    attention.k_proj.weight.view(2, -1, 64).mul_(gains)
    attention.v_proj.weight.view(2, -1, 64).div_(gains)
    attention.o_proj.weight.view(64, 2, -1).mul_(gains.view(2, 1))
    return module, [(0.011 * gains, 0.013 / gains)]


def caches(model):
    return [x for name, x in model._loaded.engine.executor.programs.arrays.items() if name.startswith("cache")]


@pytest.mark.parametrize(
    ("name", "dtype", "devices"),
    [
        ("fp8_e4m3fn", torch.float8_e4m3fn, 1),
        pytest.param("fp8_e5m2", torch.float8_e5m2, 4, marks=pytest.mark.long, id="sharded"),
    ],
)
def test_without_scales_keys_and_values_are_rounded_as_they_are(load, round_cache, tmp_path, name, dtype, devices):
    module = reference("llama", layers=1)
    model = load(save(module, tmp_path), devices, cache_dtype=name)
    assert logit_error(model, module, LENGTHS) > 1e-3
    round_cache(module, dtype=dtype)
    assert logit_error(model, module, LENGTHS) < 1e-5 and decode_error(model, module, LENGTHS) < 1e-5
    assert [cache.dtype.itemsize for cache in caches(model)] == [1]


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.long), 4], ids=["whole", "sharded"])
def test_each_heads_scales_reach_the_write_and_leave_a_softcap_right(load, round_cache, tmp_path, devices):
    module, scales = out_of_range("gemma2", layer_types=["sliding_attention"], attn_logit_softcapping=0.2)
    model = load(save(module, tmp_path, COMPRESSED, scales), devices, **E4M3)
    round_cache(module, scales)
    assert logit_error(model, module, LENGTHS) < 1e-5 and decode_error(model, module, LENGTHS) < 1e-5
    assert not model._loaded.blueprint.parts.layers.find(Op.ALL_GATHER)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_scales_in_16_bits_are_about_as_good_as_in_32_and_far_better_than_none(load, round_cache, tmp_path, dtype):
    module, scales = out_of_range("llama")
    exact = module(IDS).logits
    scaled = load(save(module, tmp_path / "scaled", COMPRESSED, scales), dtype=dtype, **E4M3)
    unscaled = load(save(module, tmp_path / "plain"), dtype=dtype, **E4M3)
    round_cache(module, scales)
    ours, without, theirs = ((x(IDS).logits - exact).norm() for x in (scaled, unscaled, module))
    assert ours < 1.3 * theirs and 10 * ours < without < inf


@pytest.mark.long
def test_the_warm_up_changes_no_result(load, tmp_path):
    module, _ = out_of_range("llama")  # which any calibration would change a great deal
    cold, warm = (load(save(module, tmp_path), max_batch_size=1, **E4M3) for _ in range(2))
    warm._loaded.warm_up()
    assert torch.equal(cold(IDS).logits, warm(IDS).logits)


@pytest.mark.long
def test_layers_that_share_keys_share_their_scales_and_their_cache(load, round_cache, tmp_path):
    module = reference("gemma4_text", num_hidden_layers=2, layer_types=["full_attention"] * 2, num_kv_shared_layers=1)
    scales = [(0.011, 0.013), (0.017, 0.019)]
    model = load(save(module, tmp_path, COMPRESSED, scales), **E4M3)
    round_cache(module, scales[:1] * 2)
    assert logit_error(model, module, LENGTHS) < 1e-4
    assert len(find_states(model._loaded.blueprint.parts.layers, model._loaded.runtime.state)) == 1


@pytest.fixture
def blueprint_of(monkeypatch, runtime):
    """Loads a folder as far as its last blueprint."""

    def start(blueprint, *_):
        return loading.Loaded(None, blueprint, None, None, None)

    monkeypatch.setattr(loading, "_start", start)
    common = {"runtime": runtime, "tensor_parallel": 1}
    return lambda folder, **options: loading.load_pretrained(str(folder), LoadOptions(**common | options)).blueprint


def divisors(blueprint):
    """Returns what the first layer's keys and values are divided by."""
    layer = blueprint.parts.layers.find(Op.MIX)[0]
    return [x.input("y").settings.values[0] if x.op is Op.DIV else 1 for x in map(layer.input, "kv")]


@pytest.fixture(scope="module")
def tiny():
    return reference("llama", layers=1)


@pytest.mark.parametrize(
    ("settings", "names", "saved", "expected"),
    [
        (COMPRESSED, ("k_scale", "v_scale"), ([0.5], [3.0]), [0.5, 3]),
        (COMPRESSED, ("k_proj.output_scale", "v_proj.output_scale"), ([0.5], [3.0]), [0.5, 3]),
        (MODELOPT, ("k_proj.k_scale", "v_proj.v_scale"), (2.0, 3.0), [2, 3]),
        (None, ("k_proj.k_scale", "v_proj.v_scale"), (2.0, 3.0), [2, 3]),
        (AUTO_FP8, ("kv_scale",), (0.5,), [0.5, 0.5]),
        (MODELOPT, (), (), [1, 1]),
        (COMPRESSED | {"kv_cache_scheme": SCHEME | {"dynamic": True}}, (), (), [1, 1]),
    ],
    ids=["compressed-tensors", "its early form", "ModelOpt", "undeclared", "AutoFP8", "ModelOpt's cast", "dynamic"],
)
def test_each_format_is_read_with_the_option_and_passed_over_without(
    blueprint_of, tiny, tmp_path, settings, names, saved, expected
):
    save(tiny, tmp_path, settings, [saved], names)
    assert divisors(blueprint_of(tmp_path, **E4M3)) == expected
    assert divisors(blueprint_of(tmp_path)) == [1, 1]


def test_scales_are_found_beside_weights_that_are_saved_under_other_names(blueprint_of, tiny, tmp_path):
    def drop_prefix(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    edit_tensors(save(tiny, tmp_path, COMPRESSED, [(0.5, 3.0)]), drop_prefix)
    assert divisors(blueprint_of(tmp_path, **E4M3)) == [0.5, 3]


@pytest.mark.parametrize(
    ("settings", "saved", "problem"),
    [
        (COMPRESSED, (), "lacks model.layers.0.self_attn.k_scale"),
        (None, (0.5,), "lacks model.layers.0.self_attn.v_scale"),
        (COMPRESSED, (0.5, [1.0, 2.0, 3.0]), r"self_attn.v_scale is \[3\].* each of 2 heads"),
        *((COMPRESSED, ([1.0, bad], 0.5), f"self_attn.k_scale holds {bad:g}, ") for bad in (0.0, -1.0, inf, nan)),
    ],
)
def test_a_missing_or_bad_scale_is_named(blueprint_of, tiny, tmp_path, settings, saved, problem):
    with pytest.raises(CheckpointError, match=problem):
        blueprint_of(save(tiny, tmp_path, settings, [saved]), **E4M3)


@pytest.mark.parametrize(
    "settings",
    [
        COMPRESSED | {"config_groups": {"group_0": {"weights": SCHEME | {"num_bits": 6}}}},
        COMPRESSED | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
        MODELOPT | {"quant_algo": "INT8_SQ"},
    ],
)
def test_a_checkpoint_that_also_changes_its_weights_is_not_taken_for_a_plain_one(
    blueprint_of, tiny, tmp_path, settings
):
    with pytest.raises(UnsupportedError, match=f"(?i){settings['quant_method']} checkpoints with"):
        blueprint_of(save(tiny, tmp_path, settings), **E4M3)


@pytest.mark.long
def test_a_latent_is_rounded_without_the_scales_of_the_keys_that_it_expands_to(blueprint_of, tmp_path):
    save(reference("deepseek_v3", layers=1), tmp_path, COMPRESSED, [(0.5, 3.0)])
    (layer,) = blueprint_of(tmp_path, **E4M3).parts.layers.find(Op.MIX)
    assert layer.settings.absorbed.cache_dtype == torch.float8_e4m3fn and layer.input("k").op is Op.CAT


@pytest.mark.long
def test_recurrent_state_keeps_its_type(blueprint_of, tmp_path):
    save(reference("qwen3_next"), tmp_path)
    wide, narrow = (blueprint_of(tmp_path, **options) for options in ({}, E4M3))
    assert 0 < narrow.memory.per_slot == wide.memory.per_slot and narrow.memory.per_token < wide.memory.per_token


def test_a_model_that_does_not_fit_is_told_of_the_option_where_it_could_help(blueprint_of, tiny, tmp_path):
    save(tiny, tmp_path)
    for options, is_told in (({}, True), (E4M3, False)):
        with pytest.raises(DeviceError, match="does not fit") as error:
            blueprint_of(tmp_path, cache_tokens=2**40, **options)
        assert ("cache_dtype" in str(error.value)) == is_told


@pytest.mark.long
def test_hosts_agree_on_the_option_and_on_the_scales(blueprint_of, tiny, tmp_path, monkeypatch):
    folder, other = (save(tiny, tmp_path / str(scale), COMPRESSED, [(scale, 3.0)]) for scale in (0.5, 0.25))
    thread = threading.local()
    monkeypatch.setattr(loading, "open_hosts", lambda _: thread.host)
    make_skeleton, one_at_a_time = loading.Skeletons.of, threading.Lock()

    def skeletons_of(*arguments):
        with one_at_a_time:  # since accelerate patches PyTorch for the whole process meanwhile
            return make_skeleton(*arguments)

    monkeypatch.setattr(loading.Skeletons, "of", skeletons_of)

    def load_on(host, folder, options):
        thread.host = host
        try:
            return divisors(blueprint_of(folder, **options))
        except InvalidInputError as error:
            return str(error).partition(" has another")[0]

    def outcomes(last_folder, last_options):
        with three_hosts(monkeypatch) as hosts:
            return on_each(load_on, hosts, [folder, folder, last_folder], [E4M3, E4M3, last_options])

    assert outcomes(folder, E4M3) == [[0.5, 3]] * 3
    assert outcomes(folder, {"cache_dtype": "fp8_e5m2"}) == outcomes(other, E4M3) == ["host 2"] * 3


@pytest.mark.parametrize(("dtype", "largest"), [(jnp.float8_e4m3fn, 448), (jnp.float8_e5m2, 57344)])
@pytest.mark.parametrize("source", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_values_saturate(source, dtype, largest):
    x = jnp.array([1.1 * largest, 65000, inf], source)
    assert stored(jnp.stack([x, -x]), jnp.dtype(dtype)).astype(float).tolist() == [[largest] * 3, [-largest] * 3]


@pytest.mark.parametrize("tokens", [1, 8])
def test_a_step_on_a_cpu_neither_converts_nor_copies_the_cache(blueprint_of, tiny, tmp_path, runtime, tokens):
    blueprint = blueprint_of(save(tiny, tmp_path), max_step_tokens=8, cache_tokens=2**16, **E4M3)
    if runtime != "jax" or blueprint.runtime.platform != "cpu":
        pytest.skip("it reads what JAX compiles for a CPU")
    graph = blueprint.stages.layers(tokens).graph
    (cache,) = (x for x in graph.donated if x.name.startswith("cache"))
    assert blueprint.runtime.compile(graph).memory_analysis().temp_size_in_bytes < cache.nbytes / 8


@pytest.mark.long
@pytest.mark.optimized
def test_a_real_models_perplexity_rises_by_under_one_percent(runtime):
    text = " ".join(topics[name] for name in ("execmodel", "objects", "import"))  # of Python's language reference
    ids = transformers.AutoTokenizer.from_pretrained(REAL_MODELS[0]).encode(" ".join(text.split()))
    ids = torch.tensor(ids[:3072]).view(6, 512)
    model = AutoModelForCausalLM.from_pretrained(REAL_MODELS[0], runtime=runtime, tensor_parallel=1, **E4M3)
    module = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODELS[0], dtype=torch.float32)
    with torch.no_grad():
        ours, exact = (x(ids, labels=ids).loss for x in (model, module))
    print(f"perplexity {exact.exp():.3f} in float32, {ours.exp():.3f} with an 8-bit cache")
    assert ours != exact and (ours - exact).exp() < 1.01
