"""A model with quantized matrices gives transformers' logits for the numbers that they stand for, however it is cut."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from optimum_tpu.api.model import Model
from optimum_tpu.graph import build as b
from optimum_tpu.graph import splits
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.capture.capture import capture
from optimum_tpu.graph.formats import Element, Format, Stored
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Graph
from optimum_tpu.graph.ops import PRODUCTS, Op
from optimum_tpu.graph.passes.cuts import over_own_inputs
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.passes.rounding import ROUNDINGS
from optimum_tpu.loading import load
from optimum_tpu.loading.blueprint import Blueprint
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.tools.bench.shapes import shape_config
from tests.configs import small_config
from tests.matrices import FORMATS, random_matrix
from tests.models import SMALL_LIMITS, logit_error, reference
from tests.tpu_path.audit import blueprint_for

ONE_BUCKET = {"max_step_tokens": 1}
LENGTHS = (3, 6)
PROJECTION = re.compile(r"_proj(\.weight)?$")
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
LONG = pytest.mark.long


@pytest.fixture
def load_stored(runtime, need_devices):
    """Replaces a module's projections by random ones, whose format `format_of` gives, and loads those as parts."""

    def start(module, format_of, devices, reordered=False, **options):
        need_devices(devices)
        stored, parts = {}, {}
        for seed, (name, weight) in enumerate(module.named_parameters()):
            if PROJECTION.search(name) and (format := format_of(name)):
                parts[name], matrix = random_matrix(format, weight.shape, seed)
                stored[name] = Stored(format, order_of=name if reordered else None)
                if reordered:
                    noise = torch.rand(*weight.shape[:-2], 1, weight.shape[-1], generator=torch.manual_seed(seed))
                    parts[name]["order"] = noise.argsort().squeeze(-2).int()
                    matrix = matrix.scatter(-1, noise.argsort().expand_as(matrix), matrix)
                weight.copy_(matrix)
        options = LoadOptions(runtime=runtime, **SMALL_LIMITS | ONE_BUCKET | {"tensor_parallel": devices} | options)
        empty = skeleton.from_module(module, torch.float32)
        blueprint = Blueprint.of(empty, open_runtime(runtime, devices), options, 64, edited=True, stored=stored)
        plain = load._reader(module)

        def read(name, part):
            return parts[name][part] if part else plain(name, None)

        return Model(load._start(blueprint, module.config, module.generation_config, torch.float32, read))

    return start


def formats_in(model):
    """The format of each product of the layers, or None for a plain one."""
    products = model._loaded.blueprint.parts.layers.find(*PRODUCTS)
    return [getattr(node.settings, "format", None) for node in products]


@pytest.mark.parametrize(
    ("model_type", "devices", "sizes"),
    [
        pytest.param("llama", 4, {"intermediate_size": 200}, id="shares that cut through groups"),
        pytest.param("mixtral", 4, {"intermediate_size": 256}, id="experts by width and by expert"),
    ],
)
def test_each_product_may_have_a_format_of_its_own(load_stored, model_type, devices, sizes):
    formats = {
        "q_proj": FORMATS["nvfp4"],
        "k_proj": FORMATS["nvfp4"],
        "v_proj": FORMATS["fp8"],
        "o_proj": Format(Element.FP8, group=24),
        "gate_proj": FORMATS["int8 groups"],
        "up_proj": None,
        "gate_up_proj": FORMATS["mxfp4"],
        "down_proj": FORMATS["int4 zeros"],
    }
    module = reference(model_type, layers=1, **sizes)
    model = load_stored(module, lambda name: formats[name.removesuffix(".weight").split(".")[-1]], devices)
    assert logit_error(model, module, LENGTHS) < 1e-5
    used = formats_in(model)
    assert used.count(FORMATS["nvfp4"]) == 1, "queries and keys are fused"
    assert used.count(None) == 1, "only `up_proj`, or the router, is plain"


@pytest.mark.parametrize(("model_type", "devices"), [("mixtral", 4), pytest.param("llama", 3, marks=LONG)])
def test_inputs_may_be_reordered_for_each_matrix_and_each_expert(load_stored, model_type, devices):
    module = reference(model_type, layers=1, intermediate_size=256)
    model = load_stored(module, lambda name: FORMATS["int4 zeros"], devices, reordered=True)
    assert logit_error(model, module, LENGTHS) < 1e-5
    for node in model._loaded.blueprint.parts.layers.find(Op.QUANTIZED_LINEAR):
        assert node.settings.experts in (None, module.config.to_dict().get("num_local_experts", 0) // devices)


@LONG
@pytest.mark.parametrize("group", [256, 300], ids=["of two blocks", "of a whole row"])
def test_large_groups_are_cut_into_blocks_and_laid_out_as_for_a_tpu(load_stored, monkeypatch, group):
    of = Parts.of
    monkeypatch.setattr(Parts, "of", lambda *arguments, **keywords: of(*arguments, **keywords | {"aligned": True}))
    module = reference("mixtral", layers=1, intermediate_size=300)
    model = load_stored(module, lambda name: replace(FORMATS["int4 zeros"], group=group), 2)
    assert logit_error(model, module, LENGTHS) < 1e-5
    assert {format.group for format in formats_in(model) if format} == {128}


@pytest.mark.parametrize("seed", range(20))
def test_the_devices_partial_sums_add_up_wherever_their_shares_end(seed):
    random = np.random.default_rng(seed)
    inputs, devices, group = (int(random.integers(1, most)) for most in (100, 9, 40))
    indices = splits.evenly(inputs, devices, multiple=int(random.integers(1, 9)))
    if seed % 2:  # as when heads are dealt out
        indices = random.permutation(inputs)[indices]
    format = Format(Element.INT8, group, has_zeros=True)
    parts, matrix = random_matrix(format, (5, inputs), seed)
    x = torch.randn(1, inputs)

    leaves = tuple(b.placeholder("", part.shape, part.dtype) for part in parts.values())
    own = b.placeholder("", (1, indices.shape[1]), torch.float32)
    rows, weight = over_own_inputs(
        own, b.dequantize(format, leaves, x.dtype), indices, splits.first_occurrences(indices)
    )
    total = 0
    for device in range(devices):

        def value(node, *inputs, device=device):
            return torch.from_numpy(node.settings.values[device]) if node.op is Op.TABLE else evaluate(node, *inputs)

        arguments = (x[:, indices[device]], *parts.values())
        spread, values, scales, zeros = Graph((own, *leaves), (rows, *weight.inputs)).run(value, arguments)
        group_of = torch.arange(values.shape[1]) // group
        total += spread @ ((values.float() - zeros[:, group_of]) * scales[:, group_of]).T
    torch.testing.assert_close(total, x @ matrix.T)


def by_row(weight, dtype, largest):
    scale = weight.abs().amax(-1, keepdim=True) / largest
    steps = weight / scale
    return (steps if dtype.is_floating_point else steps.round()).to(dtype).float() * scale


def in_sixteen_steps(group):
    low, high = group.amin(-1, keepdim=True).clamp(max=0), group.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 15).bfloat16().float()
    first = (low / scale).round()
    return (group / scale).round().clamp(first, first + 15) * scale


ROUND = {
    "int8": lambda weight: by_row(weight, torch.int8, 127),
    "fp8": lambda weight: by_row(weight, torch.float8_e4m3fn, 448),
    "int4": lambda weight: torch.cat([in_sixteen_steps(x) for x in weight.split(ROUNDINGS["int4"].group, -1)], -1),
}


def rounded(module, quantize):
    """What rounding at load should equal. Routers and an embedding of its own are spared, and the head is int8."""
    for name, weight in module.named_parameters():
        if weight is module.lm_head.weight:
            weight.copy_(ROUND["int8"](weight))
        elif PROJECTION.search(name):
            weight.copy_(ROUND[quantize](weight))
    return module


@pytest.mark.parametrize(
    ("quantize", "devices", "tied"),
    [
        ("int8", 1, True),
        ("int8", 4, False),
        ("int4", 4, True),
        pytest.param("int4", 1, False, marks=LONG),
        pytest.param("fp8", 1, True, marks=LONG),
        ("fp8", 4, False),
    ],
)
def test_rounding_at_load_equals_transformers_on_rounded_weights(accelerate, quantize, devices, tied):
    module = reference("mixtral", layers=1, intermediate_size=200, tie_word_embeddings=tied)
    model = accelerate(module, tensor_parallel=devices, quantize=quantize, **ONE_BUCKET)
    assert logit_error(model, rounded(module, quantize), LENGTHS) < 1e-5
    assert [format for format in formats_in(model) if format] == [ROUNDINGS[quantize]] * 4


@pytest.mark.parametrize(("quantize", "expected"), [("int8", ["fp8 blocks", "int4"]), ("int4", [None, "int4"])])
def test_only_what_is_stored_in_more_bits_is_rounded(quantize, expected):
    graph = capture(skeleton.from_config(small_config("llama", layers=1), torch.float32))
    layer = "model.layers.0.{}.weight".format
    stored = {layer("self_attn.o_proj"): Stored(FORMATS["fp8 blocks"]), layer("mlp.down_proj"): Stored(FORMATS["int4"])}
    products = Parts.of(graph, 1, stored, quantize).layers.find(*PRODUCTS)
    output, down = (FORMATS.get(name, ROUNDINGS[quantize]) for name in expected)
    assert [node.settings.format for node in products] == [ROUNDINGS[quantize], output, ROUNDINGS[quantize], down]


@pytest.mark.parametrize("tpu", ["v5e-1", "v5e-4"])
def test_a_tied_head_shares_its_rounded_values_with_the_embedding(tpu):
    config = small_config("llama", layers=1, hidden_size=160, vocab_size=4000, tie_word_embeddings=True)
    parts = blueprint_for(config, tpu, quantize="int4").parts
    (head,) = parts.head.find(*PRODUCTS)
    large = [name for name, x in parts.weights.items() if x.ndim == 2 and x.shape[0] >= 1000]
    assert large == [head.input("values").name]


def test_keys_and_values_are_rounded_and_fused_however_narrow():
    layers = blueprint_for(shape_config("llama-70b", num_hidden_layers=1), "v5e-1", quantize="int8").parts.layers
    products = layers.find(*PRODUCTS)
    assert products[0].input("values").shape == (8192 + 2 * 1024, 8192)
    assert {node.input("values").dtype for node in products} == {torch.int8}


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_rounding_spares_just_the_routers_however_wide(model_type):
    config = small_config(model_type)
    config = small_config(model_type, **{name: 24 for name in EXPERT_COUNTS if name in vars(config)})
    layers = blueprint_for(config, "v5e-1", quantize="int8").parts.layers
    assert {node.input("weight").shape for node in layers.find(Op.LINEAR, Op.GROUPED_LINEAR)} == {(24, 64)}
