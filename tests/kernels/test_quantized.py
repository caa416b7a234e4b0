"""A quantized product equals that with the numbers which its matrix stands for. On a CPU the GPU's is interpreted."""

from dataclasses import replace
from functools import partial

import jax
import pytest
import torch

from optimum_tpu.graph.quantized import QuantizedProduct
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.kernels.quantized import activations
from optimum_tpu.kernels.quantized.product import quantized_linear
from tests.kernels.test_kernels import gpu_kernel, lowered_for_a_gpu, platform_or_skip
from tests.matrices import FORMATS, product_error

GROUPED = [name for name, format in FORMATS.items() if format.group]
DENSE, EXPERTS = (200, 1100), (4, 130, 300)  # none is whole blocks, and the first has enough to be shared out
HERE = Target(jax.default_backend(), jax.devices()[0].device_kind)
H100 = Target("gpu", "NVIDIA H100 80GB HBM3")
ROUNDING = {torch.bfloat16: 1e-2, torch.float16: 2e-3}


@pytest.fixture
def gpu(monkeypatch):
    if platform_or_skip("gpu"):
        return HERE
    kernel = gpu_kernel("quantized")
    monkeypatch.setattr(kernel, "product", partial(kernel.product, interpret=True))
    return H100


@pytest.mark.parametrize("shape", [DENSE, EXPERTS], ids=["dense", "experts"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_in_float32(name, shape, rounding):
    assert product_error(FORMATS[name], shape, 5, torch.float32, HERE) < rounding


@pytest.mark.parametrize(
    ("shape", "tokens", "dtype"),
    [(DENSE, 3, torch.bfloat16), (EXPERTS, 70, torch.float16)],
    ids=["dense", "experts"],
)
@pytest.mark.parametrize("name", GROUPED)
def test_the_gpu_kernel(gpu, name, shape, tokens, dtype):
    assert product_error(FORMATS[name], shape, tokens, dtype, gpu) < ROUNDING[dtype]


@pytest.mark.parametrize("name", FORMATS)
def test_the_gpu_kernels_lower_with_what_cannot_be_interpreted(name):
    gpu_kernel("quantized")
    layer = QuantizedProduct(FORMATS[name], 256, 256, torch.bfloat16, experts=4)
    shapes = {part: jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for part, x in layer.array_types.items()}
    for tokens in (1, 512):
        shapes["x"] = jax.ShapeDtypeStruct((tokens, 256), "bfloat16")
        shapes["ids"] = jax.ShapeDtypeStruct((tokens, 1), "int32")
        assert "triton" in lowered_for_a_gpu(partial(quantized_linear, layer, target=H100), shapes).as_text()


@pytest.mark.parametrize(
    ("name", "shape", "most"),
    [("int8", DENSE, 0.02), ("fp8", DENSE, 0.05), ("fp8 blocks", DENSE, 0.05), ("fp8 blocks", EXPERTS, 0.05)],
)
def test_a_large_step_loses_only_what_rounding_its_rows_does(gpu, name, shape, most):
    made_for_it = product_error(FORMATS[name], shape, 520, torch.float16, gpu)
    weights_alone = product_error(replace(FORMATS[name], rounds_activations=False), shape, 520, torch.float16, gpu)
    assert weights_alone < ROUNDING[torch.float16] < made_for_it < most


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("int8", Target("tpu", "TPU v4"), False),
        ("int8", Target("tpu", "TPU v5 lite"), True),
        ("fp8", Target("tpu", "TPU v6 lite"), False),
        ("fp8", Target("tpu", "TPU7x"), True),
        ("fp8 blocks", Target("tpu", "TPU7x"), False),
        ("fp8 blocks", H100, True),
        ("fp8", Target("gpu", "NVIDIA A100-SXM4-80GB"), False),
        ("int8", Target("cpu", "cpu"), False),
    ],
)
def test_rows_are_rounded_only_in_large_16_bit_steps_on_chips_that_gain(name, target, expected):
    layer = QuantizedProduct(FORMATS[name], 256, 256, torch.bfloat16)
    assert activations.are_rounded(layer, 512, target) == expected
    assert not activations.are_rounded(layer, 256, target)
    assert not activations.are_rounded(replace(layer, dtype=torch.float32), 512, target)
    assert not activations.are_rounded(replace(layer, tuned=False), 512, target)
