"""A checkpoint in each format gives transformers' logits for the weights that it stands for, and stays quantized."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.quantized.prediction import predict_stored
from optimum_tpu.checkpoint.ties import tied_names
from optimum_tpu.checkpoint.weights import Weights
from optimum_tpu.errors import CheckpointError, UnsupportedError
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.ops import PRODUCTS, Op
from optimum_tpu.options import LoadOptions
from tests.checkpoint.quantized.writers import GROUP, as_awq, as_gptq, as_modelopt, by_compressed_tensors
from tests.configs import small_config
from tests.models import SMALL_LIMITS, logit_error, reference

LONG = pytest.mark.long
LEFT_OUT = "model.layers.0.self_attn.v_proj"
OUTPUT = r".*\.(o|down)_proj"
GROUPS = {"group_size": GROUP}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A checkpoint whose one layer has experts, and a dense MLP beside them. Each expert is saved as three layers."""
    folder = tmp_path_factory.mktemp("plain")
    sizes = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
    reference("qwen2_moe", layers=1, **sizes).save_pretrained(folder)
    return folder


def matrices_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if tensor.ndim == 2}


def weights_in(folder):
    module = skeleton.from_config(transformers.AutoConfig.from_pretrained(folder), torch.float32)
    files = TensorFiles(Repository.of(str(folder), LoadOptions()))
    return Weights(module, files, module.state_dict().keys(), tied_names(module)), module


def projections(layers):
    return {name: weight for name, weight in layers.items() if name.endswith("_proj") and name != LEFT_OUT}


def two_presets(first, second):
    """Returns a writer that has the `second` for the projections that end a block, so each is dense and in experts."""
    groups = {"Linear": first, f"re:{OUTPUT}": second}
    return partial(by_compressed_tensors, groups=groups, ignore=["lm_head", "re:.*gate$", LEFT_OUT])


def gptq(layers, **variant):
    return as_gptq(projections(layers), dynamic={f"-:{LEFT_OUT}": {}}, **variant)


def awq(layers):
    return as_awq(projections(layers), modules_to_not_convert=["v_proj"])


def modelopt(layers):
    return as_modelopt(projections(layers), lambda name: "FP8" if re.match(OUTPUT, name) else "NVFP4")


# Each writer, and the formats of the products that begin and that end a block.
CHECKPOINTS = {
    "NVFP4, W4A16_ASYM": (
        two_presets(("NVFP4", {}), ("W4A16_ASYM", GROUPS)),
        "fp4 in groups of 16",
        "int4 in groups of 16",
    ),
    "W8A8, W4A16": (two_presets(("W8A8", {}), ("W4A16", GROUPS)), "int8", "int4 in groups of 16"),
    "FP8, W8A16": (two_presets(("FP8", {}), ("W8A16", GROUPS)), "fp8", "int8 in groups of 16"),
    "FP8_DYNAMIC, FP8_BLOCK": (
        two_presets(("FP8_DYNAMIC", {}), ("FP8_BLOCK", {"block_structure": [24, 32]})),
        "fp8",
        "fp8 in groups of 32",
    ),
    "GPTQ 1 reordered": (partial(gptq, reordered=True), "int4 in groups of 16", "int4 in groups of 16"),
    "GPTQ 2": (partial(gptq, version=2), "int4 in groups of 16", "int4 in groups of 16"),
    "AWQ": (awq, "int4 in groups of 16", "int4 in groups of 16"),
    "ModelOpt": (modelopt, "fp4 in groups of 16", "fp8"),
}
QUICK = [("NVFP4, W4A16_ASYM", 4), ("GPTQ 1 reordered", 1)]


@pytest.fixture
def load_and_compare(plain, tmp_path, runtime, need_devices):
    def load(quantized, devices):
        need_devices(devices)
        options = SMALL_LIMITS | {"runtime": runtime, "tensor_parallel": devices, "max_step_tokens": 1}
        model = AutoModelForCausalLM.from_pretrained(quantized.save(plain, tmp_path), dtype=torch.float32, **options)
        expanded = quantized.save(plain, tmp_path / "expanded", expanded=True)
        module = transformers.AutoModelForCausalLM.from_pretrained(expanded).requires_grad_(False)
        assert logit_error(model, module, (3, 6)) < 1e-5
        return model

    return load


@pytest.mark.parametrize(
    ("kind", "devices"),
    [
        pytest.param(kind, devices, marks=() if (kind, devices) in QUICK else LONG)
        for kind in CHECKPOINTS
        for devices in (1, 4)
    ],
)
def test_logits_equal_transformers_on_the_expanded_weights(plain, load_and_compare, kind, devices):
    """In NVFP4, the gate and the up projection of each expert have global scales of their own."""
    write, first, second = CHECKPOINTS[kind]
    model = load_and_compare(write(matrices_in(plain)), devices)

    layers = model._loaded.blueprint.parts.layers
    quantized = [node.settings for node in layers.find(Op.QUANTIZED_LINEAR)]
    assert [str(product.format) for product in quantized if product.experts] == [first, second]
    dense = sorted(str(product.format) for product in quantized if not product.experts)
    assert dense == sorted([first, second] * 2), "queries are fused with keys, and the gate with the up projection"
    assert len(layers.find(*PRODUCTS)) - len(quantized) == 2, "the values are plain, and the fused routers"


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_config_alone_tells_how_the_files_hold_each_weight(plain, tmp_path, kind):
    write, *_ = CHECKPOINTS[kind]
    weights, module = weights_in(write(matrices_in(plain)).save(plain, tmp_path))
    predicted = predict_stored(module, torch.float32)
    assert predicted == {name: replace(stored, order_of=None) for name, stored in weights.stored.items()}
    assert len(predicted) == 8 and f"{LEFT_OUT}.weight" not in predicted


@pytest.mark.parametrize(
    ("kind", "layer"), [("W8A8, W4A16", "up_proj"), ("ModelOpt", "up_proj"), ("ModelOpt", "down_proj")]
)
def test_one_expert_without_scales_is_not_taken_for_a_plain_one(plain, tmp_path, kind, layer):
    write, *_ = CHECKPOINTS[kind]
    quantized = write(matrices_in(plain))
    name = f"model.layers.0.mlp.experts.2.{layer}.weight"
    quantized.tensors = {key: x for key, x in quantized.tensors.items() if not key.startswith(f"{name}_scale")}
    with pytest.raises(CheckpointError, match=f"{name} is .* but has no scales"):
        weights_in(quantized.save(plain, tmp_path))


@LONG
def test_the_embedding_the_routers_and_the_head_may_be_quantized_too(plain, load_and_compare):
    groups = {"Linear": ("W8A8", {}), "Embedding": ("W4A16", GROUPS)}
    quantized = by_compressed_tensors(matrices_in(plain), groups)
    assert len(quantized.weights) == len(matrices_in(plain))
    model = load_and_compare(quantized, 4)
    assert model._loaded.blueprint.parts.head.find(Op.QUANTIZED_LINEAR)


def group_of(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq", "bits": 4}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
REFUSED = {
    "3-bit `int`": group_of(num_bits=3),
    "6-bit `float`": group_of(num_bits=6, type="float"),
    "`marlin-24`": group_of("marlin-24"),
    "`dense`": group_of("dense"),
    "`lut-b`": group_of("lut-b"),
    "`dynamic` weights": group_of(dynamic=True),
    "`actorder` `other`": group_of(actorder="other"),
    "`attn_head`": group_of(strategy="attn_head"),
    "floats that are not `symmetric`": group_of(type="float", symmetric=False),
    "`sparse-24-bitmask`": group_of() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "`transform_config`": group_of() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "preset `W4A16`": group_of() | {"config_groups": {"W4A16": ["Linear"]}},
    "`bits` of 3": GPTQ | {"bits": 3},
    "`bits` of 2": GPTQ | {"dynamic": {".*mlp": {"bits": 2}}},
    "`marlin`": GPTQ | {"is_marlin_format": True},
    "`bitblas`": GPTQ | {"checkpoint_format": "bitblas"},
    "`int16`": GPTQ | {"pack_dtype": "int16"},
    "`rotation`": GPTQ | {"rotation": "hadamard"},
    "`group_size` of 0": GPTQ | {"group_size": 0},
    "`bits` of 8": AWQ | {"bits": 8},
    "`gemv`": AWQ | {"version": "GEMV"},
    "`llm-awq`": AWQ | {"backend": "llm-awq"},
    "`adapter`": AWQ | {"adapter": {"name": "lora"}},
    "`W4A8_AWQ`": MODELOPT | {"quant_algo": "W4A8_AWQ"},
    "`pre_quant_scale`": MODELOPT | {"pre_quant_scale": True},
    "`INT8_SQ`": MODELOPT
    | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LEFT_OUT: {"quant_algo": "INT8_SQ"}}},
}


def load_config_alone(folder, settings):
    """With no weights in the folder, whatever looked for them first would fail in another way."""
    config = small_config("llama", layers=1).to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    AutoModelForCausalLM.from_pretrained(folder, **SMALL_LIMITS)


@pytest.mark.parametrize("variant", REFUSED)
def test_an_unknown_variant_is_refused_by_name_before_the_download(tmp_path, variant):
    with pytest.raises(UnsupportedError, match=f"checkpoints with .*{variant}.* cannot be read"):
        load_config_alone(tmp_path, REFUSED[variant])


def test_a_faulty_expression_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"`\*gate` in the quantization_config is no regular expression"):
        load_config_alone(tmp_path, group_of() | {"ignore": ["re:*gate"]})
