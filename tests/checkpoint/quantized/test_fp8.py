"""An fp8 checkpoint stands for the weights of a plain one, whose values were multiplied out block by block."""

import itertools
import math
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from optimum_tpu import CheckpointError, UnsupportedError
from tests.checkpoint.quantized.folders import LONG, assert_same_weights, load, products_in, weights_in
from tests.loading.test_load import edit_config, edit_tensors
from tests.models import logit_error, reference

MATRICES = re.compile(r"(proj|proj_with_mqa|\.w\d|c_attn|c_fc)(\.weight)?$")
UP = "model.layers.0.mlp.up_proj.weight"
EXPERT = "model.layers.0.block_sparse_moe.experts.3.w1.weight"


def quantized(weight, block):
    """Returns the FP8 values, their scales, and the product of the two. A side of None spans the matrix."""
    *stack, rows, columns = weight.shape
    height = block[0] or rows
    width = block[1] or columns
    grid = (*stack, math.ceil(rows / height), math.ceil(columns / width))
    scales = 2.0 ** torch.randint(-9, -3, grid, generator=torch.Generator().manual_seed(0))
    values = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    product = torch.empty_like(weight)
    for *matrix, i, j in itertools.product(*map(range, grid)):
        area = (*matrix, slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width))
        values[area] = (weight[area] / scales[*matrix, i, j]).to(values.dtype)
        product[area] = values[area].float() * scales[*matrix, i, j]
    return values, scales, product


@pytest.fixture
def save(tmp_path):
    """Saves a module in `fp8` and in `plain`. `stored` gives a weight's scales their name and their form."""

    def save(module, block, stated, stored=lambda name, scales: {f"{name}_scale_inv": scales}, **options):
        module.save_pretrained(tmp_path / "plain", **options)
        shutil.copytree(tmp_path / "plain", tmp_path / "fp8")
        products = {}

        def quantize(tensors):
            for name in list(filter(MATRICES.search, tensors)):
                tensors[name], scales, products[name] = quantized(tensors[name], block)
                tensors.update(stored(name, scales))

        edit_tensors(tmp_path / "fp8", quantize)
        edit_tensors(tmp_path / "plain", lambda tensors: tensors.update(products))
        edit_config(tmp_path / "fp8", quantization_config={"quant_method": "fp8", "weight_block_size": stated})

    return save


def by_transformers(folder, block, **settings):
    """Quantizes a checkpoint with transformers' own packer, and returns its module with the weights expanded again."""
    plain = shutil.copytree(folder, folder / "plain")
    products = {}

    def quantize(tensors):
        for name in list(filter(MATRICES.search, tensors)):
            size = [side or whole for side, whole in zip(block, tensors[name].shape)]
            quantizer = SimpleNamespace(
                quantization_config=transformers.FineGrainedFP8Config(weight_block_size=size, **settings)
            )
            packed = Fp8Quantize(quantizer).convert({name: tensors[name]})
            products[name] = Fp8Dequantize(quantizer)._dequantize_one(*packed.values(), torch.float32)
            tensors.update(packed)

    edit_tensors(folder, quantize)
    edit_tensors(plain, lambda tensors: tensors.update(products))
    config = transformers.FineGrainedFP8Config(weight_block_size=block if all(block) else None, **settings)
    edit_config(folder, quantization_config=config.to_dict())
    return transformers.AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)


@pytest.mark.parametrize(
    ("block", "format", "devices"),
    [
        pytest.param((32, 32), "fp8 in groups of 32", 1, id="block-1", marks=LONG),
        pytest.param((32, 32), "fp8 in groups of 32", 4, id="block-4"),
        pytest.param((1, None), "fp8", 1, id="channel-1", marks=LONG),
        pytest.param((1, None), "fp8", 4, id="channel-4", marks=LONG),
        pytest.param((None, None), "fp8", 1, id="tensor-1", marks=LONG),
        pytest.param((None, None), "fp8", 4, id="tensor-4", marks=LONG),
    ],
)
def test_logits_equal_transformers_on_the_expanded_weights(runtime, need_devices, tmp_path, block, format, devices):
    """The one layer has experts and a dense MLP. On 4 devices, a share of the MLP's 96 is no multiple of the block."""
    need_devices(devices)
    sizes = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
    reference("qwen2_moe", layers=1, **sizes).save_pretrained(tmp_path)
    module = by_transformers(tmp_path, block)
    model = load(tmp_path, runtime, tensor_parallel=devices)
    assert logit_error(model, module, (3, 6)) < 1e-5
    assert products_in(model) == {f"{format}, dense": 4, f"{format}, experts": 2, "plain": 1}
    assert str(model._loaded).endswith(f", {format})")


@LONG
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [("gpt2", {}), ("llama4_text", {}), ("deepseek_v3", {"first_k_dense_replace": 0})],
    ids=["transposed layers", "transposed experts", "latent attention"],
)
def test_other_kinds_of_matrix_give_transformers_logits(save, runtime, need_devices, tmp_path, model_type, sizes):
    need_devices(2)
    save(reference(model_type, layers=1, **sizes), (16, 32), [16, 32])
    model = load(tmp_path / "fp8", runtime, tensor_parallel=2)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain").requires_grad_(False)
    assert logit_error(model, module, (3, 6)) < 1e-5
    assert products_in(model)["plain"] == (model_type != "gpt2"), "only a router"


def test_transformers_powers_of_two_stay_one_byte_each(tmp_path):
    reference("llama", layers=1).save_pretrained(tmp_path)
    by_transformers(tmp_path, (16, 16), scale_fmt="ue8m0")
    assert_same_weights(tmp_path, tmp_path / "plain")
    assert weights_in(tmp_path).read(UP, "scales").dtype == torch.uint8


@pytest.mark.parametrize(
    ("model_type", "sizes", "block"),
    [
        pytest.param("llama", {"intermediate_size": 192}, [128, 128], id="one column of scales"),
        pytest.param("llama", {}, [40, 24], id="oblong blocks"),
        pytest.param("phi3", {}, [80, 48], id="saved fused"),
        pytest.param("mixtral", {}, [64, 48], id="experts fused at load"),
        pytest.param("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}, [128, 128]),
    ],
)
def test_blocks_have_the_configs_size_and_the_last_may_be_partial(save, tmp_path, model_type, sizes, block):
    save(reference(model_type, layers=2, **sizes), block, stated=block)
    assert_same_weights(tmp_path / "fp8", tmp_path / "plain")


@pytest.mark.parametrize(
    ("block", "form"),
    [((40, 48), lambda x: x), ((1, None), lambda x: x), ((1, None), torch.squeeze), ((None, None), torch.squeeze)],
    ids=["block", "channel", "flat channel", "expert"],
)
def test_experts_saved_as_one_stack_each_have_their_own_scales(save, tmp_path, block, form):
    def stored(name, scales):
        return {f"{name}_scale_inv": form(scales)}

    save(reference("mixtral", layers=1), block, [40, 48], stored, save_original_format=False)
    assert_same_weights(tmp_path / "fp8", tmp_path / "plain")


def test_fbgemm_has_a_scale_for_each_channel(save, tmp_path):
    save(reference("llama", layers=1), (1, None), None, lambda name, scales: {f"{name}_scale": scales})
    edit_config(tmp_path / "fp8", quantization_config=transformers.FbgemmFp8Config().to_dict())
    assert_same_weights(tmp_path / "fp8", tmp_path / "plain")
    assert str(weights_in(tmp_path / "fp8").stored[UP].format) == "fp8"


@pytest.mark.parametrize("stated", [None, [16, 16]])
@pytest.mark.parametrize("block", [(None, None), (1, None)], ids=["tensor", "row"])
def test_scales_may_be_for_a_tensor_or_for_each_channel(save, tmp_path, block, stated):
    save(reference("llama", layers=1), block, stated)
    assert_same_weights(tmp_path / "fp8", tmp_path / "plain")


def test_a_matrix_with_a_scale_for_each_input_is_expanded_with_a_warning(save, tmp_path, caplog):
    save(reference("llama", layers=1), (None, 1), None)
    assert_same_weights(tmp_path / "fp8", tmp_path / "plain", stays_quantized=False)
    assert "Expanding model.layers.0.mlp.down_proj.weight and 6 more weights" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "form"),
    [
        ("weight_scale", torch.squeeze),
        ("qscale_weight", torch.squeeze),
        ("scale", lambda scales: scales.to(torch.float8_e8m0fnu)),
        ("weight_scale_inv", lambda scales: (scales.log2() + 127).to(torch.uint8)),
    ],
)
def test_every_spelling_of_scales(save, tmp_path, suffix, form):
    def stored(name, scales):
        return {name.removesuffix("weight") + suffix: form(scales)}

    save(reference("llama", layers=1), (None, None), None, stored)
    assert_same_weights(tmp_path / "fp8", tmp_path / "plain")


@pytest.mark.parametrize("experts", [r"experts\.", r"experts\.3\."], ids=["all", "one, so that its stack is expanded"])
def test_fp4_experts_in_an_fp8_checkpoint_are_unpacked(save, tmp_path, experts):
    save(reference("mixtral", layers=1), (16, 16), [16, 16])
    products = {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(experts + ".*weight$", name)]:
            outputs, inputs = tensors[name].shape
            tensors[name] = values = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
            tensors[f"{name}_scale_inv"] = scales = torch.rand(outputs, inputs // 32)
            products[name] = Fp8Dequantize(None)._dequantize_one(values, scales)

    edit_tensors(tmp_path / "fp8", quantize)
    edit_tensors(tmp_path / "plain", lambda tensors: tensors.update(products))
    assert_same_weights(tmp_path / "fp8", tmp_path / "plain", stays_quantized="3" not in experts)


@pytest.mark.parametrize(("model_type", "name"), [("llama", UP), ("mixtral", EXPERT)])
@pytest.mark.parametrize("shape", [(3, 2), (6, 1), (4, 6), (24,), None])
def test_scales_that_are_missing_or_fit_no_layout_are_named(save, tmp_path, model_type, name, shape):
    save(reference(model_type, layers=1), (16, 16), [16, 16])  # 96 by 64 values have 6 by 4 scales
    scale = f"{name}_scale_inv"
    edit_tensors(tmp_path / "fp8", lambda x: x.update({scale: torch.ones(shape)}) if shape else x.pop(scale))
    with pytest.raises(CheckpointError, match=name):
        weights_in(tmp_path / "fp8")


def test_scales_that_the_config_does_not_announce_are_refused(save, tmp_path):
    save(reference("llama", layers=1), (16, 16), [16, 16])
    edit_config(tmp_path / "fp8", drop=["quantization_config"])
    with pytest.raises(UnsupportedError, match=f"{UP} is quantized"):
        weights_in(tmp_path / "fp8").read(UP)
