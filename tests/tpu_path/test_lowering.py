"""The engine's own stages lower for each generation of TPU, and their text passes the audit."""

from dataclasses import replace

import pytest
import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.graph.ops import COLLECTIVES, Op
from optimum_tpu.kernels.experts import tpu as tpu_experts
from optimum_tpu.loading.kernel_trials import comparison
from optimum_tpu.tools.bench.shapes import shape_config
from tests.architectures.families import FAMILIES, real_width_config
from tests.tpu_path import audit
from tests.tpu_path.audit import BUCKETS, blueprint_for
from tests.tpu_path.chip_memory import assert_step_fits
from tests.tpu_path.lowered import SLICES, Lowered, lowered_for

LLAMA = shape_config("llama-8b", num_hidden_layers=2)


@pytest.mark.parametrize(("tokens", "quantize"), [(BUCKETS[0], None), (BUCKETS[-1], "int8")])
@pytest.mark.parametrize("tpu", SLICES)
def test_the_step_on_every_generation(tpu, tokens, quantize):
    step = Lowered(blueprint_for(LLAMA, tpu, quantize=quantize), "layers", tokens)
    audit.dense_step(step, layers=2)
    assert_step_fits(step)


@pytest.mark.parametrize("tpu", SLICES)
def test_the_sampler_on_every_generation(tpu):
    audit.sampler(Lowered, blueprint_for(LLAMA, tpu))


@pytest.mark.parametrize("tpu", SLICES)
def test_the_stages_for_drafts_on_every_generation(tpu):
    blueprint = blueprint_for(LLAMA, tpu, speculate=4)
    assert blueprint.limits.token_buckets == BUCKETS
    assert Lowered(blueprint, "sample_after_drafts", blueprint.limits.row_bucket(5)).collectives().total() <= 2
    assert not Lowered(blueprint, "advance", blueprint.limits.token_bucket(5)).collectives()


def test_every_program_that_a_server_warms_up():
    blueprint = blueprint_for(LLAMA, "v6e-4")
    for tokens in BUCKETS:
        audit.dense_step(Lowered(blueprint, "layers", tokens), layers=2)
    for stage in ("logprobs", "gather", "load_history", "load_bias", "copy_page", "reset"):
        assert Lowered(blueprint, stage, blueprint.limits.row_buckets[-1]).collectives().total() <= 2


def test_all_of_llama_70b_on_several_hosts():
    audit.dense_step(Lowered(blueprint_for(shape_config("llama-70b"), "v6e-16"), "layers", 16), layers=80)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_at_its_real_width(family):
    step = Lowered(blueprint_for(real_width_config(family), "v5e-8"), "layers", 16)
    audit.family_step(step)
    assert step.attention_kernels() == 2
    assert_step_fits(step)
    planned = [node.op.value.replace("_", "-") for node in step.graph.find(*COLLECTIVES)]
    assert sorted(step.collectives().elements()) == sorted(planned)


@pytest.mark.parametrize("cache_dtype", [None, "fp8_e4m3fn"])
def test_a_large_step_has_a_kernel_for_each_form_of_a_latent(cache_dtype):
    blueprint = blueprint_for(real_width_config("DeepSeek V3"), "v6e-4", cache_dtype=cache_dtype)
    step = Lowered(blueprint, "layers", BUCKETS[-1])
    assert step.attention_kernels() == 2 * 2 and step.updates_caches_in_place()
    assert {cache.shape[2:] for cache in step.graph.donated if cache.name.startswith("cache")} == {(640,)}
    assert_step_fits(step)


@pytest.mark.parametrize(("tokens", "quantize"), [(16, None), (2048, "int8")])
@pytest.mark.parametrize("family", ["Mixtral", "Qwen 3 MoE", "gpt-oss"])
def test_experts_are_multiplied_in_tiles_that_divide_them_and_fit(family, tokens, quantize):
    step = Lowered(blueprint_for(real_width_config(family), "v5e-8", quantize=quantize), "layers", tokens)
    products = step.named("ragged_dot")
    assert len(products) == 4
    for product in products:
        text = product.attributes["mhlo.frontend_attributes"]["ragged_dot_tiling"].value
        tiles = tpu_experts.Tiling(*map(int, text.split(",")))
        rows, (_, inputs, outputs) = product.operands[0].type.shape[0], product.operands[1].type.shape
        assert rows % tiles.rows == inputs % tiles.inputs == outputs % tiles.outputs == 0
        assert tiles.vmem_bytes(itemsize=2) < 16 * 2**20


def test_portable_kernels_leave_only_plain_xla():
    step = Lowered(blueprint_for(real_width_config("Mixtral"), "v5e-8", kernels="portable"), "layers", 512)
    assert not step.attention_kernels() and not step.named("ragged_dot") and step.updates_caches_in_place()


@pytest.mark.parametrize(("quantize", "kernels"), [("int8", 3), ("int4", 5)])
def test_the_programs_of_the_check_at_load(quantize, kernels):
    blueprint = blueprint_for(real_width_config("Mixtral"), "v5e-8", quantize=quantize)
    runtime = blueprint.runtime
    layers = [layer for layer in blueprint.parts.kernel_layers if runtime.kernel_name(layer) != PORTABLE]

    def is_tuned(graph):
        text = lowered_for(runtime.tpu.generation, runtime.devices, graph)[1].as_text()
        return "tpu_custom_call" in text or "ragged_dot" in text

    assert len(layers) == kernels
    for layer in layers:
        compared = comparison(layer, blueprint.limits, runtime.state)
        assert not is_tuned(compared.reference)
        assert [is_tuned(trial.graph) for trial in compared.trials] == [True] * 3


def is_attention(node):
    return node.op is Op.OUTPUT and node.settings.index == 0


def with_a_fault(plant):
    blueprint = blueprint_for(LLAMA, "v5e-8")
    stage = blueprint.stages.build("layers", 16)
    blueprint.stages.build = lambda *_: replace(stage, graph=plant(stage.graph))
    return Lowered(blueprint, "layers", 16)


def test_an_extra_all_gather_is_seen():
    def gather(node):
        return b.narrow(b.all_gather(node, 0, 8), 0, 0, node.shape[0]) if is_attention(node) else node

    with pytest.raises(AssertionError, match="the planned collectives"):
        audit.dense_step(with_a_fault(lambda graph: graph.rewrite(gather)), layers=2)


@pytest.mark.parametrize(
    "plant",
    [
        lambda graph: replace(graph, donated=graph.donated[1:]),
        lambda graph: replace(graph, outputs=(*graph.outputs[1::-1], *graph.outputs[2:])),
    ],
    ids=["not donated", "returned in the other's place"],
)
def test_a_cache_that_would_be_copied_is_seen(plant):
    with pytest.raises(AssertionError, match="the cache donated"):
        audit.dense_step(with_a_fault(plant), layers=2)


def test_a_layer_without_the_kernel_is_seen():
    def blank(graph):
        first = next(node for node in graph.body if is_attention(node))
        zeros = b.expand(b.scalar(0, torch.bfloat16), first.shape)
        return graph.rewrite(lambda node: zeros if node is first else node)

    with pytest.raises(AssertionError, match="the kernel in every layer"):
        audit.dense_step(with_a_fault(blank), layers=2)
