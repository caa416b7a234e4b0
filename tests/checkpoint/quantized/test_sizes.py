"""At real shapes, the weights take as much memory on a TPU's chips as in their files. All of it is arithmetic."""

import pytest

from optimum_tpu.options import LoadOptions
from optimum_tpu.slices import Slice
from optimum_tpu.tools.bench.shapes import shape_config
from optimum_tpu.tools.plan import Choice, Planner
from tests.checkpoint.quantized.folders import LONG

GIB = 2**30
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


def compressed_tensors(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


FORMATS = {  # the config, and the bits that the files take for a weight, with its share of scales and zero points
    "fp8 by block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8 + 32 / 128**2),
    "fp8 by tensor": ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}, 8),
    "int8 by channel": (compressed_tensors(num_bits=8, strategy="channel"), 8),
    "W4A16": (compressed_tensors(num_bits=4, group_size=128), 4 + 16 / 128),
    "NVFP4": (compressed_tensors(num_bits=4, type="float", strategy="tensor_group", group_size=16), 4 + 8 / 16),
    "GPTQ": (GPTQ, 4 + 20 / 128),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
}
LAYERS = {  # a layer's weights that are quantized, and those that are not
    "llama-8b": (4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 0),
    "qwen3-30b-a3b": (2048 * (2 * 4096 + 2 * 512 + 128 * 3 * 768), 2048 * 128),
}


@pytest.fixture
def plan(tmp_path, runtime):
    if runtime != "jax":
        pytest.skip("only JAX plans for an absent TPU")

    def estimate(config, tpu):
        config.save_pretrained(tmp_path)
        return Planner(str(tmp_path), LoadOptions()).estimate(Choice(Slice.named(tpu), LoadOptions()))

    return estimate


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", ["llama-8b", pytest.param("qwen3-30b-a3b", marks=LONG)])
def test_a_layer_takes_within_a_tenth_of_its_size_in_the_files(plan, shape, format):
    """The vocabulary is cut down, since its plain matrices would hide any waste in a single layer."""
    settings, bits = FORMATS[format]
    config = shape_config(shape, num_hidden_layers=1, vocab_size=512, quantization_config=settings)
    quantized, plain = LAYERS[shape]
    in_files = quantized * bits / 8 + 2 * (plain + 2 * 512 * config.hidden_size)
    report = plan(config, "v5e-4")
    assert report.weight_bytes_per_chip * report.chips == pytest.approx(in_files, rel=0.1)
    assert report.download_bytes == pytest.approx(in_files, rel=0.04)


@LONG
def test_gpt_oss_20b_takes_under_15_gib(plan):
    report = plan(shape_config("gpt-oss-20b"), "v6e-1")
    assert report.download_bytes == pytest.approx(13.76e9, rel=1e-3), "its published files"
    assert report.fits and report.weight_bytes_per_chip < min(15 * GIB, 1.1 * report.download_bytes)


@LONG
@pytest.mark.parametrize(
    ("shape", "changes", "tpu"),
    [
        pytest.param("gpt-oss-20b", {"num_hidden_layers": 36, "num_local_experts": 128}, "v6e-4", id="gpt-oss-120b"),
        pytest.param("llama-70b", {"quantization_config": GPTQ}, "v5e-4", id="Llama 70B in 4 bits"),
    ],
)
def test_a_large_model_fits_four_chips(plan, shape, changes, tpu):
    report = plan(shape_config(shape, **changes), tpu)
    assert report.fits and 4 * report.weight_bytes_per_chip < 1.1 * report.download_bytes
