"""The real TPU compiler builds the engine's own stages, and its output passes the audit. Nothing here runs on a TPU."""

import re
from dataclasses import replace

import pytest
import transformers

from optimum_tpu.runtimes.jax.absent import has_compiler
from optimum_tpu.tools.bench.shapes import shape_config
from tests.architectures.families import FAMILIES, real_width_config
from tests.models import REAL_MODELS
from tests.runtimes.compiled import Compiled
from tests.tpu_path import audit
from tests.tpu_path.audit import BUCKETS, blueprint_for

long = pytest.mark.long
pytestmark = [pytest.mark.skipif(not has_compiler(), reason="needs libtpu"), pytest.mark.optimized]


@pytest.fixture(autouse=True)
def only_jax(runtime):
    if runtime != "jax":
        pytest.skip("compiles through JAX")


def audited(blueprint, tokens):
    step = Compiled(blueprint, "layers", tokens)
    assert step.copies() == [] and step.updates_caches_in_place()
    temporaries = step.program.memory_analysis().temp_size_in_bytes
    assert temporaries < min(blueprint.memory.workspace, 0.1 * blueprint.memory.free)
    return step


def audit_llama(shape, layers, tpu, tokens, **options):
    blueprint = blueprint_for(shape_config(shape, num_hidden_layers=layers), tpu, **options)
    step = audited(blueprint, tokens)
    audit.dense_step(step, layers)
    return step


def test_two_layers_of_llama_8b_on_v5e():
    audit_llama("llama-8b", 2, "v5e-8", 16)


@long
@pytest.mark.parametrize("tokens", [BUCKETS[0], BUCKETS[-1]])
def test_all_of_llama_8b_on_v5e(tokens):
    step = audit_llama("llama-8b", 32, "v5e-8", tokens)
    # The rows that decode are scattered 16 at a time. A prompt's are written a page at a time.
    scattered = re.findall(
        r"\(param\S+ bf16\[\d+,256,2,128\], param\S+ s32\[(\d+)[^\n]*\n(?:  .*\n)*?  ROOT %scatter", step.text
    )
    assert scattered and set(scattered) == {"16"}


@long
@pytest.mark.parametrize("tpu", ["v5e-8", "v6e-4"])
@pytest.mark.parametrize("tokens", BUCKETS[:-1])
def test_every_bucket(tpu, tokens):
    audit_llama("llama-8b", 1, tpu, tokens)


@long
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(
    ("shape", "tpu"),
    [*(("llama-8b", tpu) for tpu in ("v4-8", "v5e-8", "v5p-8", "v6e-4", "tpu7x-8")), ("llama-70b", "v5e-16")],
)
def test_the_largest_bucket_on_every_generation(shape, tpu, quantize):
    audit_llama(shape, 1, tpu, BUCKETS[-1], quantize=quantize)


@pytest.mark.parametrize("tokens", [16, pytest.param(2048, marks=long)])
@pytest.mark.parametrize("model_id", [REAL_MODELS[0], pytest.param(REAL_MODELS[1], marks=long)])
def test_narrow_heads_on_one_chip(model_id, tokens):
    config = transformers.AutoConfig.from_pretrained(model_id)
    config.num_hidden_layers = 2
    blueprint = blueprint_for(config, "v5e-1")
    audit.dense_step(audited(blueprint, tokens), 2)
    assert Compiled(blueprint, "head", 1).copies() == []


@long
@pytest.mark.parametrize("tpu", ["v5e-8", "v6e-4"])
def test_greedy_gathers_no_logits_and_the_sampler_needs_few_collectives(tpu):
    blueprint = blueprint_for(shape_config("llama-8b", num_hidden_layers=1), tpu)
    assert Compiled(blueprint, "head", blueprint.limits.row_buckets[1]).copies() == []
    audit.sampler(Compiled, blueprint)


@long
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_at_its_real_width(family):
    blueprint = blueprint_for(real_width_config(family), "v5e-8")
    audit.family_step(audited(blueprint, 16))
    assert Compiled(blueprint, "head", 8).copies() == []


@long
@pytest.mark.parametrize(("tokens", "quantize"), [*((tokens, None) for tokens in BUCKETS), (16, "int8")])
def test_the_work_of_experts_follows_the_experts_per_token(tokens, quantize):
    config = real_width_config("Mixtral", num_hidden_layers=1, num_local_experts=32)
    blueprint = blueprint_for(config, "v5e-8", quantize=quantize)
    flops = audited(blueprint, tokens).program.cost_analysis()["flops"]
    assert flops == pytest.approx(tokens * blueprint.parts.token_flops, rel=0.25)  # every expert would be 14 times that


def test_the_audit_sees_a_cache_that_is_copied():
    """With the caches returned in the wrong order, the compiler still reports them as aliased."""
    blueprint = blueprint_for(shape_config("llama-8b", num_hidden_layers=2), "v5e-8", cache_tokens=2**20)
    stage = blueprint.stages.build("layers", 16)
    *caches, hidden = stage.graph.outputs
    blueprint.stages.build = lambda *_: replace(stage, graph=replace(stage.graph, outputs=(*caches[::-1], hidden)))
    step = Compiled(blueprint, "layers", 16)
    assert step.updates_caches_in_place() and step.copies()
