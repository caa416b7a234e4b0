"""Each reader expands a library's tensors as that library does, and names whatever it cannot read."""

import re

import pytest
import torch

from optimum_tpu.checkpoint.quantized.scheme import Layer
from optimum_tpu.errors import CheckpointError, UnsupportedError
from optimum_tpu.graph.formats import Element, Format
from tests.checkpoint.quantized.writers import WITNESSES, by_compressed_tensors, witness

RECORDED = sorted(path.stem for path in WITNESSES.glob("*.safetensors"))
MODELOPT_LAYER = "model.layers.0.mlp.down_proj"
NVFP4 = Format(Element.FP4, 16, torch.float8_e4m3fn, has_row_scales=True)
BY_CHANNEL = {"strategy": "channel", "group_size": None}
# A preset of compressed-tensors, changes to its weights, and the format in which 256 inputs should be held.
PRESETS = {
    "W8A8": ({}, Format.by_row(Element.INT8, rounds_activations=True)),
    "W8A8 asymmetric": ({"symmetric": False}, Format(Element.INT8, 256, has_zeros=True)),
    "W8A16": ({}, Format(Element.INT8, 128)),
    "W8A16 by channel": (BY_CHANNEL, Format.by_row(Element.INT8)),
    "W8A16 asymmetric": ({"symmetric": False}, Format(Element.INT8, 128, has_zeros=True)),
    "W4A16": ({"actorder": "weight"}, Format(Element.INT4, 128)),
    "W4A16 by channel": (BY_CHANNEL, Format(Element.INT4, 256)),
    "W4A16_ASYM": ({}, Format(Element.INT4, 128, has_zeros=True)),
    "W4A16_ASYM by tensor": ({"strategy": "tensor", "group_size": None}, Format(Element.INT4, 256, has_zeros=True)),
    "W4A8": ({}, Format(Element.INT4, 128)),
    "W4AFP8": ({}, Format(Element.INT4, 128)),
    "FP8": ({}, Format.by_row(Element.FP8, rounds_activations=True)),
    "FP8_DYNAMIC": ({}, Format.by_row(Element.FP8, rounds_activations=True)),
    "FP8_BLOCK": ({}, Format(Element.FP8, 128, rounds_activations=True)),
    "FP8_BLOCK with partial blocks": ({"block_structure": [8, 96]}, Format(Element.FP8, 96, rounds_activations=True)),
    "NVFP4": ({}, NVFP4),
    "NVFP4A16": ({}, NVFP4),
    "MXFP4A16": ({}, Format(Element.FP4, 32, torch.uint8)),
    "MXFP8A16": ({}, Format(Element.FP8, 32, torch.uint8)),
}


def written(source, dtype=torch.float32):
    """Returns a recorded witness, or a layer in one of `PRESETS` whose outputs fill no whole number of words."""
    if source in RECORDED:
        return witness(source)
    weight = torch.randn(21, 256, generator=torch.Generator().manual_seed(0)) + torch.linspace(-4, 4, 21)[:, None]
    changes = PRESETS[source][0] if source in PRESETS else {}
    return by_compressed_tensors({"proj": weight.to(dtype)}, {"Linear": (source.split()[0], changes)})


def predicted(scheme, name, shape=(32, 64), dtype=torch.float16):
    return scheme.predict(Layer(name.removesuffix(".weight"), shape, dtype, is_head=name == "lm_head"))


@pytest.mark.parametrize("source", [*RECORDED, *PRESETS])
def test_a_matrix_expands_as_its_library_has_it_and_in_the_format_predicted(tmp_path, source):
    quantized = written(source)
    matrices = quantized.open(tmp_path)
    assert matrices.keys() == quantized.weights.keys()
    for name, matrix in matrices.items():
        torch.testing.assert_close(matrix.expanded(torch.float32), quantized.weights[name], rtol=3e-7, atol=0)
        dtype = torch.float16 if source in RECORDED else torch.float32
        assert matrix.is_compact and matrix.format == predicted(quantized.scheme, name, matrix.shape, dtype)
        if source in PRESETS:
            assert matrix.format == PRESETS[source][1]


def test_scales_stay_as_narrow_as_they_were_saved(tmp_path):
    quantized = written("W4A16", torch.bfloat16)
    (matrix,) = quantized.open(tmp_path).values()
    assert torch.equal(matrix.expanded(torch.bfloat16), quantized.weights["proj.weight"])
    assert matrix.format == Format(Element.INT4, 128, torch.bfloat16)
    assert matrix.format == predicted(quantized.scheme, "proj", matrix.shape, torch.bfloat16)


@pytest.mark.parametrize(
    "source",
    ["W4A16_ASYM", "compressed_tensors_actorder", "auto_gptq_wrapped", "gptqmodel_v1", "gptqmodel_v2", "autoawq"],
)
def test_zero_points_reach_both_ends_of_their_range_without_wrapping(tmp_path, source):
    (matrix,) = written(source).open(tmp_path).values()
    assert matrix.read("zeros").aminmax() == (-8, 7)


@pytest.mark.parametrize("source", ["NVFP4", "modelopt_nvfp4"])
def test_of_two_4_bit_floats_the_low_one_comes_first(tmp_path, source):
    quantized = written(source)
    (pairs,) = (x for x in quantized.tensors.values() if x.dtype == torch.uint8)
    pairs.fill_(0xF2)
    (matrix,) = quantized.open(tmp_path).values()
    weight = matrix.expanded(torch.float32)
    assert (weight[:, 0::2] > 0).all()
    torch.testing.assert_close(weight[:, 1::2], -6 * weight[:, 0::2])


@pytest.mark.parametrize(
    ("source", "name", "factor"),
    [("NVFP4", "proj.weight_global_scale", 0.5), ("modelopt_nvfp4", f"{MODELOPT_LAYER}.weight_scale_2", 2)],
)
def test_a_global_scale_divides_in_compressed_tensors_and_multiplies_in_modelopt(tmp_path, source, name, factor):
    quantized = written(source)
    quantized.tensors[name] *= 2
    ((weight, matrix),) = quantized.open(tmp_path).items()
    torch.testing.assert_close(matrix.expanded(torch.float32), factor * quantized.weights[weight])


PARTS = [
    ("W8A8", "proj.weight_scale"),
    ("FP8", "proj.weight_scale"),
    ("FP8_BLOCK", "proj.weight_scale"),
    *(("NVFP4", f"proj.weight_{key}") for key in ("packed", "scale", "global_scale")),
    *(
        ("compressed_tensors_actorder", f"proj.weight_{key}")
        for key in ("packed", "scale", "zero_point", "shape", "g_idx")
    ),
    *(("gptqmodel_v1", f"proj.{key}") for key in ("qweight", "scales", "qzeros", "g_idx")),
    *(("autoawq", f"proj.{key}") for key in ("qweight", "scales", "qzeros")),
    *(
        (f"modelopt_{kind}", f"{MODELOPT_LAYER}.weight_scale")
        for kind in ("fp8", "fp8_channels", "fp8_blocks", "nvfp4")
    ),
    ("modelopt_nvfp4", f"{MODELOPT_LAYER}.weight_scale_2"),
    ("modelopt_fp8_stack", "model.layers.0.mlp.experts.down_proj_weight_scale"),
    ("modelopt_nvfp4_stack", "model.layers.0.mlp.experts.down_proj_weight_scale"),
    ("modelopt_nvfp4_stack", "model.layers.0.mlp.experts.down_proj_weight_scale_2"),
]


@pytest.mark.parametrize(("source", "name"), PARTS)
def test_a_missing_tensor_is_named(tmp_path, source, name):
    quantized = written(source)
    del quantized.tensors[name]
    with pytest.raises(CheckpointError, match=f"lacks {name},|{next(iter(quantized.weights))} is .* but has no scales"):
        quantized.open(tmp_path)


@pytest.mark.parametrize(("source", "name"), PARTS)
def test_a_misshapen_tensor_is_named(tmp_path, source, name):
    quantized = written(source)
    quantized.tensors[name] = torch.stack([quantized.tensors[name]] * 3)
    with pytest.raises(CheckpointError, match=rf"{name} is \[3"):
        quantized.open(tmp_path)


def with_weights(quantized, **changes):
    (group,) = quantized.settings["config_groups"].values()
    group["weights"] |= changes
    return quantized


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("gptqmodel_v2", {"sym": True}, "proj.qzeros are not all in the middle"),
        ("gptqmodel_symmetric", {"checkpoint_format": "gptq_v2"}, "proj.qzeros are not all in the middle"),
        ("gptqmodel_v2", {"group_size": 32}, r"proj.scales is \[4, 32\]"),
        ("gptqmodel_8_bits", {"bits": 4}, r"proj.scales is \[4, 32\]"),
        ("autoawq", {"group_size": 32}, r"proj.scales is \[4, 32\]"),
        ("modelopt_fp8", {"quantization": {"quant_algo": "NVFP4"}}, "down_proj.weight is float8_e4m3fn"),
        ("modelopt_mixed", {"quantized_layers": {"other": {"quant_algo": "FP8"}}}, "not among its `quantized_layers`"),
        ("compressed_tensors_actorder", {"config_groups": {}}, "proj is quantized, but is in none"),
    ],
)
def test_a_config_that_contradicts_the_files_is_an_error(tmp_path, source, changes, message):
    quantized = written(source)
    quantized.settings |= changes
    with pytest.raises(CheckpointError, match=message):
        quantized.open(tmp_path)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("W4A16_ASYM", {"symmetric": True}, "proj.weight_zero_point is not zero"),
        ("W8A16", {"num_bits": 4}, r"proj.weight_packed is \[21, 64\]"),
        ("W8A8", {"num_bits": 4}, "proj.weight holds numbers that do not fit"),
        ("FP8_BLOCK", {"block_structure": [8, 128]}, r"proj.weight_scale is \[1, 2\]"),
    ],
)
def test_a_group_that_contradicts_the_files_is_an_error(tmp_path, source, changes, message):
    with pytest.raises(CheckpointError, match=message):
        with_weights(written(source), **changes).open(tmp_path)["proj.weight"].read("values")


def test_groups_of_unequal_sizes_are_an_error(tmp_path):
    quantized = written("gptqmodel_v1")
    quantized.tensors["proj.g_idx"][:20] = 0
    with pytest.raises(CheckpointError, match=r"proj\.g_idx does not put 64 inputs in 4 groups of 16"):
        quantized.open(tmp_path)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("modelopt_nvfp4", f"{MODELOPT_LAYER}.pre_quant_scale"),
        ("modelopt_fp8", f"{MODELOPT_LAYER}.weight_scale_2"),
        ("modelopt_nvfp4_stack", "model.layers.0.mlp.experts.down_proj_pre_quant_scale"),
        ("compressed_tensors_actorder", "proj.weight_global_scale"),
        ("compressed_tensors_actorder", "proj.v_input.weight"),
        ("gptqmodel_v2", "proj.lora_A.weight"),
        ("autoawq", "act.scales"),
    ],
)
def test_a_tensor_that_would_change_the_product_is_refused(tmp_path, source, name):
    quantized = written(source)
    quantized.tensors[name] = torch.ones(1)
    with pytest.raises(UnsupportedError, match=re.escape(name)):
        quantized.open(tmp_path)


@pytest.mark.parametrize(
    ("source", "changes", "plain"),
    [
        ("gptqmodel_v2", {}, "lm_head"),
        ("gptqmodel_v2", {"lm_head": True}, ""),
        ("gptqmodel_v2", {"dynamic": {r"-:.*\.1\.": {}}}, "lm_head layers.1.mlp.up_proj"),
        ("gptqmodel_v2", {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, "lm_head layers.0.attn.q_proj"),
        ("autoawq", {"modules_to_not_convert": ["attn"]}, "lm_head layers.0.attn.q_proj"),
        ("modelopt_nvfp4", {}, "lm_head"),
        ("modelopt_nvfp4", {"ignore": ["layers.1", "*q_proj"]}, "layers.0.attn.q_proj layers.1.mlp.up_proj"),
        ("modelopt_nvfp4", {"ignore": ["layers.1*"]}, "layers.1.mlp.up_proj layers.10.mlp.up_proj"),
        ("modelopt_nvfp4", {"ignore": []}, ""),
        (
            "compressed_tensors_actorder",
            {"ignore": ["lm_head", "re:.*attn", "up_proj"]},
            "lm_head layers.0.attn.q_proj",
        ),
    ],
)
def test_the_layers_that_a_config_leaves_out_are_predicted_plain(source, changes, plain):
    quantized = written(source)
    quantized.settings |= changes
    layers = ["lm_head", "layers.0.attn.q_proj", "layers.1.mlp.up_proj", "layers.10.mlp.up_proj"]
    assert [name for name in layers if predicted(quantized.scheme, name) is None] == plain.split()


@pytest.mark.parametrize("source", ["compressed_tensors_actorder", "modelopt_nvfp4"])
def test_a_head_is_left_out_as_lm_head_whatever_it_was_saved_as(source):
    quantized = written(source)
    quantized.settings["ignore"] = ["lm_head"]
    assert quantized.scheme.predict(Layer("embed_out", (32, 64), torch.float16, is_head=True)) is None


def test_gptq_may_change_its_settings_for_some_layers(tmp_path):
    quantized = written("gptqmodel_8_bits")
    quantized.settings |= {"bits": 4, "group_size": 32, "dynamic": {"+:proj": {"bits": 8, "group_size": 16}}}
    (matrix,) = quantized.open(tmp_path).values()
    assert torch.equal(matrix.expanded(torch.float32), quantized.weights["proj.weight"])
    assert predicted(quantized.scheme, "other") == Format(Element.INT4, 32, torch.float16, has_zeros=True)


def test_a_name_selects_a_group_before_an_expression_and_that_before_a_class(tmp_path):
    layers = {name: torch.randn(8, 128) for name in ("a.up", "b.up", "b.down")}
    quantized = by_compressed_tensors(layers, {"Linear": ("FP8", {}), "re:.*up": ("W8A8", {}), "b.up": ("W4A16", {})})
    for group, target in zip(quantized.settings["config_groups"].values(), ("re:.*up", "b.up", "Linear")):
        group["targets"] = [target]  # as earlier releases save them
    elements = {name: matrix.format.element for name, matrix in quantized.open(tmp_path).items()}
    assert elements == {"a.up.weight": Element.INT8, "b.up.weight": Element.INT4, "b.down.weight": Element.FP8}
