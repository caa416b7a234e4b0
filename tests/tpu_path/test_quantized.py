"""Quantized matrices on the TPU's path: the kernel interpreted, and each format's step lowered for each chip."""

import pytest
import torch

from optimum_tpu.graph.formats import Stored
from optimum_tpu.graph.ops import Op
from optimum_tpu.tools.bench.shapes import shape_config
from tests.architectures.families import real_width_config
from tests.matrices import FORMATS, product_error
from tests.tpu_path.audit import BUCKETS, blueprint_for
from tests.tpu_path.chip_memory import assert_step_fits
from tests.tpu_path.interpreter import V5E, interpreting
from tests.tpu_path.lowered import SLICES, Lowered

GROUPED = [name for name, format in FORMATS.items() if format.group]


@pytest.mark.parametrize(
    ("shape", "tokens", "dtype", "most"),
    [((130, 2200), 3, torch.bfloat16, 1e-2), ((4, 600, 300), 30, torch.float32, 1e-5)],
    ids=["dense, with a short last step", "experts, in several tiles"],
)
@pytest.mark.parametrize("name", GROUPED)
def test_the_kernel_equals_the_product_with_the_expanded_matrix(name, shape, tokens, dtype, most, launches):
    with interpreting():
        assert product_error(FORMATS[name], shape, tokens, dtype, V5E) < most
    assert len(launches) == 1


def stored_as(format):
    names = [f"self_attn.{part}_proj.weight" for part in "qkvo"] + ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return {f"model.layers.0.{name}": Stored(format) for name in names}


@pytest.mark.parametrize("tpu", SLICES)
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_lowers_for_each_chip_with_only_packed_matrices_as_inputs(name, tpu):
    format = FORMATS[name]
    config = real_width_config("Mixtral", num_hidden_layers=1, vocab_size=1024)
    blueprint = blueprint_for(config, tpu, stored_as(format))
    tokens = BUCKETS[-1] if SLICES.index(tpu) % 2 else BUCKETS[0]
    step = Lowered(blueprint, "layers", tokens)
    assert_step_fits(step)
    assert step.collectives() == {"all-reduce": 3}

    (router,) = step.graph.find(Op.LINEAR, Op.GROUPED_LINEAR)
    assert router.shape[-1] == config.num_local_experts
    dense_ones_are_expanded = format.element.bits == 8 and tokens > 256
    assert step.kernels("quantized_product") == (0 if not format.group else 2 if dense_ones_are_expanded else 4)

    saved = format.part_types((1, config.hidden_size))
    bytes_per_weight = (
        sum(x.shape[1] * x.dtype.itemsize for part, x in saved.items() if part != "values") / config.hidden_size
    )
    bytes_per_weight += format.element.bits / 8
    parameters = blueprint_for(config, tpu).parts.parameter_count
    assert step.weight_bytes() == pytest.approx(parameters * bytes_per_weight, rel=0.02)


@pytest.mark.parametrize("name", ["nvfp4", "int8 groups"])
def test_the_kernel_fits_the_smallest_chip_with_the_widest_layer(name):
    config = shape_config("llama-70b", num_hidden_layers=1, vocab_size=1024)
    stored = {"model.layers.0.mlp.down_proj.weight": Stored(FORMATS[name])}
    step = Lowered(blueprint_for(config, "v4-8", stored, tensor_parallel=1, dtype="float32"), "layers", 256)
    assert step.kernels("quantized_product") == 1
    assert_step_fits(step)
