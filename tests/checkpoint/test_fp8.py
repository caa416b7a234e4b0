"""An FP8 checkpoint gives the logits of a plain one whose weights were multiplied out here, block by block."""

import itertools
import math
import re
import shutil

import pytest
import torch

from optimum_tpu import AutoModelForCausalLM, CheckpointError
from tests.loading.test_load import assert_equals_transformers, edit_config, edit_tensors
from tests.models import SMALL_LIMITS, reference

MATRICES = re.compile(r"(proj|proj_with_mqa|\.w\d)(\.weight)?$")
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


@pytest.fixture
def load(runtime, tmp_path):
    return lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", runtime=runtime, **SMALL_LIMITS)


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
def test_blocks_have_the_configs_size_and_the_last_may_be_partial(save, load, tmp_path, model_type, sizes, block):
    save(reference(model_type, layers=2, **sizes), block, stated=block)
    assert_equals_transformers(load(), tmp_path / "plain")


@pytest.mark.parametrize(
    ("block", "form"),
    [((40, 48), lambda x: x), ((1, None), lambda x: x), ((1, None), torch.squeeze), ((None, None), torch.squeeze)],
    ids=["block", "channel", "flat channel", "expert"],
)
def test_experts_saved_as_one_stack_each_have_their_own_scales(save, load, tmp_path, block, form):
    def stored(name, scales):
        return {f"{name}_scale_inv": form(scales)}

    save(reference("mixtral", layers=1), block, [40, 48], stored, save_original_format=False)
    assert_equals_transformers(load(), tmp_path / "plain")


@pytest.mark.parametrize("stated", [None, [16, 16]])
@pytest.mark.parametrize("block", [(None, None), (1, None), (None, 1)], ids=["tensor", "row", "column"])
def test_scales_may_be_for_a_tensor_or_for_each_channel(save, load, tmp_path, block, stated):
    save(reference("llama", layers=1), block, stated)
    assert_equals_transformers(load(), tmp_path / "plain")


@pytest.mark.parametrize(
    ("suffix", "form"),
    [
        ("weight_scale", torch.squeeze),
        ("qscale_weight", torch.squeeze),
        ("scale", lambda scales: scales.to(torch.float8_e8m0fnu)),
        ("weight_scale_inv", lambda scales: (scales.log2() + 127).to(torch.uint8)),
    ],
)
def test_every_spelling_of_scales(save, load, tmp_path, suffix, form):
    def stored(name, scales):
        return {name.removesuffix("weight") + suffix: form(scales)}

    save(reference("llama", layers=1), (None, None), None, stored)
    assert_equals_transformers(load(), tmp_path / "plain")


def test_fp4_experts_in_an_fp8_checkpoint_are_unpacked(save, load, tmp_path):
    save(reference("mixtral", layers=1), (16, 16), [16, 16])
    codes = torch.randint(16, (96, 64))
    scales = torch.rand(96, 2) / 20
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * torch.where(codes < 8, 1, -1)
    product = torch.cat([values[:, :32] * scales[:, :1], values[:, 32:] * scales[:, 1:]], 1)
    edit_tensors(tmp_path / "fp8", lambda tensors: tensors.update({EXPERT: packed, f"{EXPERT}_scale_inv": scales}))
    edit_tensors(tmp_path / "plain", lambda tensors: tensors.update({EXPERT: product}))
    assert_equals_transformers(load(), tmp_path / "plain")


@pytest.mark.parametrize(("model_type", "name"), [("llama", UP), ("mixtral", EXPERT)])
@pytest.mark.parametrize("shape", [(3, 2), (6, 1), (4, 6), (24,), None])
def test_scales_that_are_missing_or_fit_no_layout_are_named(save, load, tmp_path, model_type, name, shape):
    save(reference(model_type, layers=1), (16, 16), [16, 16])  # 96 by 64 values have 6 by 4 scales
    scale = f"{name}_scale_inv"
    edit_tensors(tmp_path / "fp8", lambda x: x.update({scale: torch.ones(shape)}) if shape else x.pop(scale))
    with pytest.raises(CheckpointError, match=name):
        load()
