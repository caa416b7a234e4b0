"""`optimum-tpu plan`, on folders that hold a config and no weights."""

import json
import re
import shlex
from importlib.metadata import version

import pytest
import torch
import transformers

from optimum_tpu.cli import build_parser, main
from optimum_tpu.cli.arguments import load_options
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import closed
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes.jax import absent
from optimum_tpu.runtimes.jax.absent import AbsentSlice, has_compiler
from optimum_tpu.slices import GENERATIONS, Slice
from optimum_tpu.tools.bench.shapes import shape_config
from optimum_tpu.tools.plan import Choice, Planner
from tests.architectures.families import real_width_config

GIB = 2**30
SMALL = "--max-batch-prefill-tokens 16 --max-batch-size 8".split()
needs_compiler = pytest.mark.skipif(not has_compiler(), reason="needs libtpu")


@pytest.fixture(autouse=True)
def only_jax(runtime):
    if runtime != "jax":
        pytest.skip("only JAX plans for an absent TPU")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """One layer and 11.3 billion parameters, in a folder whose name a shell would split."""
    folder = tmp_path_factory.mktemp("plan") / "it's a $model"
    shape_config("llama-70b", num_hidden_layers=1, intermediate_size=368640).save_pretrained(folder)
    return folder


@pytest.fixture
def plan(capsys):
    def run(folder, tpu, *flags):
        status = main(["plan", "--model-id", str(folder), "--tpu", tpu, "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["fits"] else 1)
        return report

    return run


@pytest.mark.parametrize(
    ("names", "chips", "devices"),
    [
        ("v4-8 ct4p-hightpu-4t", 4, 4),
        ("v5e-8 v5litepod-8 ct5lp-hightpu-8t", 8, 8),
        ("v5p-8 ct5p-hightpu-4t", 4, 4),
        ("v6e-4 V6E-4 ct6e-standard-4t", 4, 4),
        ("v6e-1", 1, 1),
        ("v5e-64", 64, 64),
        ("tpu7x-8 v7x-8 tpu7x-standard-4t", 4, 8),
    ],
)
def test_google_cloud_s_names_give_the_slice_s_devices(names, chips, devices):
    (tpu,) = {Slice.named(name) for name in names.split()}
    assert (tpu.chips, AbsentSlice(tpu).devices) == (chips, devices) and Slice.named(tpu.accelerator_type) == tpu


@pytest.mark.parametrize(("name", "advice"), [("v5e-7", "v5e-4, v5e-8"), ("v4-9", "v4-8"), ("h100", "v6e-4")])
def test_an_unknown_slice_is_refused_with_known_ones(name, advice):
    with pytest.raises(InvalidInputError, match=advice):
        Slice.named(name)


@needs_compiler
@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_the_compiler_has_the_same_devices(generation):
    absent = AbsentSlice(Slice(generation, 8))
    assert (absent.compiler().devices, absent.compiler().device_kind) == (absent.devices, absent.device_kind)


@pytest.mark.parametrize(
    ("tpu", "count", "valid"),
    [("v5e-8", 3, "1, 2, 4, 6, 8"), ("v6e-4", 3, "1, 2, 4"), ("v4-8", 3, "1, 2, 4"), ("tpu7x-8", 6, "1, 2, 4, 8")],
)
def test_a_number_of_devices_that_forms_no_mesh_is_refused_with_those_that_do(tpu, count, valid):
    with pytest.raises(InvalidInputError, match=f"only as {valid}$"):
        AbsentSlice(Slice.named(tpu), count)


@needs_compiler
@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_the_usable_memory_is_what_the_compiler_allows(generation):
    inputs = [b.placeholder(str(i), (1024, 1024, 1024), torch.float32) for i in range(30)]
    graph = closed(*(b.narrow(x, 0, 0, 1) for x in inputs))
    with pytest.raises(DeviceError, match="compiler refuses") as refusal:
        AbsentSlice(Slice(generation, 4), 1).temporary_bytes(graph)
    # The figures were read from this release. Later ones report up to 0.01 less.
    less = 0 if version("libtpu") == "0.0.42" else 0.01
    assert re.search(f"({generation.usable_gib}|{generation.usable_gib - less:.2f})G", str(refusal.value))


def test_a_model_that_does_not_fit_is_not_compiled_and_the_ways_out_do_fit(plan, wide, monkeypatch):
    monkeypatch.delattr(AbsentSlice, "temporary_bytes")
    report = plan(wide, "v5e-1", *SMALL)
    assert not report["fits"] and report["cache_tokens"] == 0 and report["command"] is None
    assert report["download_is_estimate"] and report["download_bytes"] == pytest.approx(22.62e9, rel=1e-3)
    assert report["weight_bytes_per_chip"] == pytest.approx(report["download_bytes"], rel=1e-2)
    assert [(x["tpu"], x["quantize"]) for x in report["alternatives"]] == [("v5e-1", "int8"), ("v5e-4", None)]
    for way in report["alternatives"]:
        assert main([*shlex.split(way["command"])[1:], "--skip-compile"]) == 0


@pytest.mark.long
def test_int4_is_offered_where_int8_is_not_enough(plan, tmp_path):
    shape_config("llama-70b", num_hidden_layers=8, intermediate_size=2**16 + 2**14).save_pretrained(tmp_path)
    alternatives = plan(tmp_path, "v5e-1", *SMALL)["alternatives"]
    assert [(x["tpu"], x["quantize"]) for x in alternatives] == [("v5e-1", "int4"), ("v5e-4", None)]


@pytest.mark.long
def test_the_slice_offered_for_a_4_bit_checkpoint_need_not_hold_8_bits(plan, tmp_path):
    sizes = {"num_hidden_layers": 8, "intermediate_size": 3 * 2**17}  # 81 billion parameters
    settings = {"quant_method": "gptq", "bits": 4, "sym": True}
    shape_config("llama-70b", quantization_config=settings, **sizes).save_pretrained(tmp_path)
    alternatives = plan(tmp_path, "v5e-1", *SMALL)["alternatives"]
    assert [(x["tpu"], x["quantize"]) for x in alternatives] == [("v5e-4", None)]


def test_the_serve_command_carries_the_model_and_every_option(plan, wide):
    flags = [*SMALL, "--quantize", "int8", "--num-shard", "4", "--local-files-only", "--revision=-odd"]
    report = plan(wide, "v5e-8", "--skip-compile", *flags)
    served, asked = (build_parser().parse_args(x) for x in (shlex.split(report["command"])[1:], ["serve", *flags]))
    assert served.model_id == str(wide) and load_options(served) == load_options(asked) and report["chips"] == 4


def test_the_table_shows_the_plan(plan, wide, capsys):
    report = plan(wide, "v6e-4", "--skip-compile", *SMALL)
    # A step reads all but the embeddings, a quarter on each chip.
    assert report["ceiling_tokens_per_second"] == pytest.approx(1640e9 * 4 / (22.62e9 - 2.1e9), rel=1e-2)
    assert main(["plan", "--model-id", str(wide), "--tpu", "v6e-4", "--skip-compile", *SMALL]) == 0
    table = capsys.readouterr().out
    for part in ("fits v6e-4", "[####", f"{report['cache_tokens']:,} tokens", "TPU kernel", "not measured"):
        assert part in table


def test_recurrent_states_are_counted_and_shown(plan, tmp_path, capsys):
    shape_config("qwen3.5-9b", num_hidden_layers=3).save_pretrained(tmp_path)  # none of the three attends
    report = plan(tmp_path, "v5e-1", "--skip-compile", "--max-total-tokens", "4096")
    state = 3 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert report["state_bytes_per_chip"] == report["cache_bytes_per_chip"] == (report["state_slots"] + 1) * state
    assert main(["plan", "--model-id", str(tmp_path), "--tpu", "v5e-1", "--skip-compile"]) == 0
    assert re.search(r"Attention +none\n +Recurrent state +512 slots", capsys.readouterr().out)


def test_weights_that_are_there_are_measured(plan, chat_checkpoint):
    report = plan(chat_checkpoint, "v5e-1", "--skip-compile")
    size = (chat_checkpoint / "model.safetensors").stat().st_size
    assert (report["download_bytes"], report["download_is_estimate"]) == (size, False)


def test_the_compiler_has_the_last_word(wide, monkeypatch):
    choice = Choice(Slice.named("v5e-4"), LoadOptions(max_step_tokens=16))
    planner = Planner(str(wide), choice.options)
    monkeypatch.setattr(AbsentSlice, "temporary_bytes", lambda *_: 12 * GIB)
    assert planner.estimate(choice).fits and "12.00 GiB for temporaries" in planner.compile(choice).problem


def test_without_the_compiler_the_answer_is_the_same_and_says_that_nothing_was_compiled(
    plan, wide, monkeypatch, capsys
):
    monkeypatch.setattr(absent, "find_spec", lambda name: None)
    report = plan(wide, "v6e-4", *SMALL)
    assert report["fits"] and not report["compiled"] and report == plan(wide, "v6e-4", "--skip-compile", *SMALL)
    main(["plan", "--model-id", str(wide), "--tpu", "v6e-4", *SMALL])
    assert re.search(r"nothing was compiled.*jax\[tpu\]", capsys.readouterr().out)


def test_planning_many_slices_for_long_rope_gives_the_length_that_loading_allows(plan, tmp_path, caplog):
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48, "original_max_position_embeddings": 4096}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    sizes = {"num_hidden_layers": 8, "intermediate_size": 2**17, "max_position_embeddings": 131072}
    transformers.Phi3Config(rope_parameters=rope, **sizes).save_pretrained(tmp_path)
    alternatives = plan(tmp_path, "v5e-1", *SMALL)["alternatives"]
    assert [x["max_total_tokens"] for x in alternatives] == [4096, 4096]
    assert caplog.text.count("limited to 4096 tokens") == 1


def test_an_8_bit_cache_is_offered_for_the_full_length_of_long_rope(plan, tmp_path):
    factors = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64, "original_max_position_embeddings": 4096}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    sizes = {"num_hidden_layers": 1, "hidden_size": 4096, "max_position_embeddings": 2**20, "dtype": "bfloat16"}
    transformers.Phi3Config(rope_parameters=rope, **sizes).save_pretrained(tmp_path)
    narrow, short, larger = plan(tmp_path, "v5e-1", "--max-total-tokens", str(2**20), *SMALL)["alternatives"]
    assert "--tpu v5e-1 --kv-cache-dtype fp8_e4m3fn" in narrow["command"]
    assert [x["cache_dtype"] for x in (narrow, short, larger)] == ["fp8_e4m3fn", None, None]
    assert [x["max_total_tokens"] for x in (narrow, short, larger)] == [2**20, 4096, 2**20]


@needs_compiler
@pytest.mark.long
@pytest.mark.optimized
def test_the_largest_step_is_compiled(plan, tmp_path):
    shape_config("llama-8b", num_hidden_layers=2).save_pretrained(tmp_path)
    report = plan(tmp_path, "v5e-8", "--max-batch-prefill-tokens", "256")
    assert report["fits"] and report["compiled"]
    assert 0 < report["temporary_bytes_per_chip"] < report["workspace_bytes_per_chip"]


@pytest.mark.long
def test_llama_70b_needs_int8_on_v5e_8_and_fits_v6e_8(plan, tmp_path):
    shape_config("llama-70b").save_pretrained(tmp_path)
    report = plan(tmp_path, "v5e-8")
    assert not report["fits"] and report["weight_bytes_per_chip"] > 16 * GIB
    assert [(x["tpu"], x["quantize"]) for x in report["alternatives"]] == [("v5e-8", "int8"), ("v5e-16", None)]
    assert plan(tmp_path, "v6e-8", "--skip-compile")["fits"]


LONG_CONTEXTS = {  # the config, the slice, more flags, a token's bytes on a chip in a plain cache, and the gain on that
    "windows": (lambda: shape_config("gemma3-27b"), "v6e-4", [], 62 * 4 * 2 * 128 * 2, 4),
    "latents": (
        lambda: real_width_config("DeepSeek V3", num_hidden_layers=3),
        "v6e-4",
        [],
        3 * 32 * (192 + 128) * 2,
        10,
    ),
    "8 bits": (
        lambda: shape_config("llama-8b"),
        "v5p-8",
        ["--num-shard", "1", "--kv-cache-dtype", "fp8_e4m3fn"],
        32 * 8 * 2 * 128 * 2,
        1.9,
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LONG_CONTEXTS)
def test_long_sequences_take_a_fraction_of_a_plain_cache(plan, tmp_path, name):
    config, tpu, flags, plain_bytes, gain = LONG_CONTEXTS[name]
    config = config()
    config.max_position_embeddings = 131072
    config.save_pretrained(tmp_path)
    report = plan(tmp_path, tpu, "--max-total-tokens", "32768", *flags)
    room = report["memory_bytes_per_chip"] - report["weight_bytes_per_chip"] - report["workspace_bytes_per_chip"]
    assert report["cache_bytes_per_chip"] <= room
    assert report["cache_sequences"] >= gain * room / (32768 * plain_bytes)
