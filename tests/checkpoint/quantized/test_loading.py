"""What loading does around any format: it sizes by the config, trusts the files, and expands only when it must."""

import json
import shutil
import threading
import weakref

import peft
import pytest
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM, CheckpointError, DeviceError, InvalidInputError, UnsupportedError
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.weights import Weights
from optimum_tpu.graph.ops import Op
from optimum_tpu.loading import load as loading
from optimum_tpu.loading.blueprint import Blueprint
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.tools.bench.shapes import shape_config
from optimum_tpu.tools.plan import Planner
from tests.checkpoint.quantized.folders import LONG, load, products_in, weights_in
from tests.checkpoint.quantized.test_fp8 import by_transformers
from tests.configs import small_config
from tests.loading.test_load import edit_config, edit_tensors
from tests.models import SMALL_LIMITS, logit_error, reference
from tests.runtimes.hosts.threads import on_each, three_hosts

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
BLOCKS = "fp8 in groups of 16, dense"


@pytest.fixture
def expanded(tmp_path):
    """Saves a Llama in fp8 in `tmp_path`, and gives transformers' module with the same weights."""
    reference("llama", layers=1).save_pretrained(tmp_path)
    return by_transformers(tmp_path, (16, 16))


@pytest.fixture
def drawn(monkeypatch):
    """The number of quantized weights in each blueprint that is drawn."""
    counts, of = [], Blueprint.of
    monkeypatch.setattr(Blueprint, "of", lambda *x, **y: counts.append(len(y["stored"])) or of(*x, **y))
    return counts


@pytest.fixture(params=["load", "plan"])
def open_config(request, tmp_path, runtime):
    """Loads or plans a folder with no weights. Whatever gets as far as looking for them fails to load."""

    def start(settings, **options):
        small_config("llama", layers=1).save_pretrained(tmp_path)
        if settings:
            edit_config(tmp_path, quantization_config=settings)
        if request.param == "plan":
            return Planner(str(tmp_path), LoadOptions(**options))
        with pytest.raises(CheckpointError, match="has no weights"):
            load(tmp_path, runtime, **options)

    return start


def test_a_config_that_is_right_is_drawn_up_once(expanded, drawn, tmp_path, runtime):
    assert products_in(load(tmp_path, runtime)) == {BLOCKS: 4}
    assert drawn == [7]


def test_where_the_files_differ_from_the_config_they_hold(expanded, drawn, tmp_path, runtime):
    """The config leaves out a layer that is quantized, does not leave out two that are plain, and ties the head."""

    def restore(tensors):
        for name in ("model.layers.0.mlp.down_proj.weight", "model.layers.0.self_attn.o_proj.weight"):
            tensors[name] = expanded.get_parameter(name).data
            del tensors[f"{name}_scale_inv"]

    edit_tensors(tmp_path, restore)
    edit_config(tmp_path, quantization_config=FP8 | {"modules_to_not_convert": ["q_proj"]})
    assert products_in(load(tmp_path, runtime)) == {BLOCKS: 2, "plain": 2}
    assert drawn == [6, 5]
    edit_config(tmp_path, tie_word_embeddings=True)
    assert logit_error(load(tmp_path, runtime), expanded, (3,)) < 1e-5


@LONG
def test_hosts_draw_up_again_together_and_only_if_their_files_agree(expanded, tmp_path, runtime, monkeypatch):
    edit_config(tmp_path, quantization_config=FP8 | {"modules_to_not_convert": ["q_proj"]})
    shutil.copy(tmp_path / "config.json", tmp_path / "plain")
    thread, one_at_a_time, make_skeleton = threading.local(), threading.Lock(), loading.Skeletons.of

    def skeletons_of(*arguments):
        with one_at_a_time:  # since accelerate patches PyTorch for the whole process meanwhile
            return make_skeleton(*arguments)

    monkeypatch.setattr(loading.Skeletons, "of", skeletons_of)
    monkeypatch.setattr(loading, "open_hosts", lambda _: thread.host)
    monkeypatch.setattr(loading, "_start", lambda blueprint, *_: loading.Loaded(None, blueprint, None, None, None))

    def load_on(host, folder):
        thread.host = host
        try:
            loaded = loading.load_pretrained(str(folder), LoadOptions(runtime=runtime, **SMALL_LIMITS))
        except InvalidInputError as error:
            return str(error).partition(" than")[0]
        return len(loaded.blueprint.parts.layers.find(Op.LINEAR))

    def outcomes(last_folder):
        with three_hosts(monkeypatch) as hosts:
            return on_each(load_on, hosts, [tmp_path, tmp_path, last_folder])

    assert outcomes(tmp_path) == [0] * 3
    assert outcomes(tmp_path / "plain") == ["host 2 has another set of weights"] * 3


def test_a_model_is_sized_in_its_format_before_the_download(tmp_path, runtime, monkeypatch):
    monkeypatch.setattr(type(open_runtime(runtime, 1)), "free_bytes", lambda self: 2**32)
    shape_config("llama-70b", num_hidden_layers=3, vocab_size=1024).save_pretrained(tmp_path)
    with pytest.raises(DeviceError, match="does not fit"):
        load(tmp_path, runtime, dtype="bfloat16")
    edit_config(tmp_path, quantization_config=GPTQ)
    with pytest.raises(CheckpointError, match="has no weights"):
        load(tmp_path, runtime, dtype="bfloat16")


def test_weights_pass_through_the_host_a_few_parts_at_a_time(tmp_path, runtime, monkeypatch):
    reference("llama", layers=3).save_pretrained(tmp_path)
    by_transformers(tmp_path, (16, 16))
    alive, most, whole, read = weakref.WeakValueDictionary(), [], set(), Weights.read

    def counted(self, name, part=None):
        alive[name, part] = tensor = read(self, name, part)
        most.append(len(alive))
        whole.update(() if part else [name])
        return tensor

    monkeypatch.setattr(Weights, "read", counted)
    load(tmp_path, runtime)
    assert len(most) > 3 * 7 * 2 and max(most) <= 3, "queries, keys and values are fused"
    assert not any("_proj" in name for name in whole)


def test_the_formats_in_the_files_are_found_without_reading_a_matrix(tmp_path, monkeypatch):
    reference("mixtral", layers=1).save_pretrained(tmp_path)
    by_transformers(tmp_path, (16, 16))
    monkeypatch.delattr(TensorFiles, "read")
    assert len(weights_in(tmp_path).stored) == 6


@pytest.mark.parametrize("where", ["keyword", "dictionary", "config.json"])
def test_dequantize_expands_every_weight(expanded, tmp_path, runtime, where):
    asked = {"keyword": transformers.FineGrainedFP8Config(dequantize=True), "dictionary": {"dequantize": True}}
    edit_config(tmp_path, quantization_config=FP8 | {"dequantize": where not in asked})
    model = load(tmp_path, runtime, quantization_config=asked.get(where))
    assert products_in(model) == {"plain": 4} and str(model._loaded).endswith(", float32)")
    if where == "keyword":
        assert logit_error(model, expanded, (3,)) < 1e-5


@LONG
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_the_weights_that_an_adapter_changes_are_expanded(expanded, drawn, tmp_path, runtime):
    settings = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(expanded, settings).eval().requires_grad_(False)
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path)
    adapted.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "adapter", runtime)
    assert logit_error(model, adapted, (3,)) < 1e-5
    assert products_in(model) == {BLOCKS: 3, "plain": 2} and drawn == [5]


@LONG
@pytest.mark.parametrize(
    ("model_type", "settings", "products"),
    [
        ("llama", FP8, {BLOCKS: 8}),
        ("mixtral", GPTQ, {"int4 in groups of 32, dense": 4, "int4 in groups of 32, experts": 4, "plain": 2}),
        ("gpt_oss", {"quant_method": "mxfp4"}, {"fp4 in groups of 32, experts": 4, "plain": 6}),
    ],
)
def test_random_weights_are_drawn_in_the_configs_format(runtime, model_type, settings, products):
    config = small_config(model_type, layers=2, quantization_config=settings)
    model = AutoModelForCausalLM.from_config(config, runtime=runtime, **SMALL_LIMITS | {"max_step_tokens": 1})
    assert products_in(model) == products
    assert 0.05 < model(torch.tensor([[5]])).logits.std() < 1


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "`bitsandbytes`"),
        ({"load_in_4bit": True}, "`bitsandbytes`"),
        ({"quant_method": "hqq"}, "`hqq`"),
        (FP8 | {"activation_scheme": "other"}, "`other`"),
    ],
)
def test_an_unknown_format_is_refused_by_name_before_the_download(open_config, settings, name):
    with pytest.raises(UnsupportedError, match=f"{name} cannot be read"):
        open_config(settings)


@pytest.mark.parametrize(
    ("settings", "quantize", "found"),
    [(None, "gptq", "not quantized"), (GPTQ, "awq", "quantized with `gptq`"), (FP8, "marlin", "quantized with `fp8`")],
)
def test_tgis_name_for_a_method_must_be_the_checkpoints(open_config, settings, quantize, found):
    with pytest.raises(InvalidInputError, match=f"is {quantize}, but the checkpoint is {found}"):
        open_config(settings, quantize=quantize)


@pytest.mark.parametrize("quantize", ["gptq", "marlin"])
def test_tgis_name_for_the_checkpoints_method_is_accepted(open_config, quantize):
    open_config(GPTQ, quantize=quantize)


def test_tgis_name_for_a_method_is_refused_for_a_plain_config_or_module(llama):
    for start, source in [(AutoModelForCausalLM.from_config, llama.config), (AutoModelForCausalLM.from_model, llama)]:
        with pytest.raises(InvalidInputError, match="is awq, but the checkpoint is not quantized"):
            start(source, quantize="awq")


@pytest.mark.parametrize(
    ("file", "settings", "refusal"),
    [
        ("quantize_config.json", {"bits": 3}, "GPTQ .* `bits` of 3"),
        ("quant_config.json", {"w_bit": 8}, "AWQ .* `bits` of 8"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT8_SQ"}}, "ModelOpt .* `INT8_SQ`"),
    ],
)
def test_a_tools_own_file_counts_where_the_config_is_silent(open_config, tmp_path, file, settings, refusal):
    (tmp_path / file).write_text(json.dumps(settings))
    with pytest.raises(UnsupportedError, match=refusal):
        open_config(None)
    open_config(FP8)


def test_a_checkpoint_with_only_modelopts_own_file_stays_quantized(tmp_path, runtime):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_inv")]:
            tensors[name.removesuffix("_inv")] = tensors.pop(name).squeeze()

    reference("llama", layers=1).save_pretrained(tmp_path)
    by_transformers(tmp_path, (None, None))
    edit_tensors(tmp_path, rename)
    edit_config(tmp_path, drop=["quantization_config"])
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert products_in(load(tmp_path, runtime)) == {"fp8, dense": 4}
