"""The programs for adapters, hidden states and given embeddings lower for a TPU, and pass the plain step's audit."""

import pytest

from optimum_tpu.graph.variants import Variant
from optimum_tpu.tools.bench.shapes import shape_config
from tests.tpu_path import audit
from tests.tpu_path.audit import BUCKETS, blueprint_for
from tests.tpu_path.lowered import SLICES, Lowered

LLAMA = shape_config("llama-8b", num_hidden_layers=2)


@pytest.mark.parametrize("tpu", SLICES)
def test_a_step_with_adapters_has_no_collective_more(tpu):
    audit.dense_step(Lowered(blueprint_for(LLAMA, tpu, max_loras=8), "layers", BUCKETS[0]), layers=2)


def test_a_large_step_with_adapters_on_a_quantized_base():
    audit.dense_step(Lowered(blueprint_for(LLAMA, "v6e-4", max_loras=8, quantize="int4"), "layers", BUCKETS[-1]), 2)


def test_the_variants_of_a_step_run_on_the_plain_model_s_arrays():
    blueprint = blueprint_for(LLAMA, "v5e-8", max_loras=1)
    plain = {x.name: x.type for x in blueprint.stages.build("layers", BUCKETS[0]).graph.inputs}
    for variant in (Variant(taps="all"), Variant(takes_embeddings=True)):
        (name,) = blueprint.stages.names_for(variant)
        step = Lowered(blueprint, name, BUCKETS[0])
        audit.dense_step(step, layers=2)
        assert {x.name: x.type for x in step.graph.inputs if "embed" not in x.name} == plain
    assert blueprint.stages.names_for(Variant(taps="last")) == ["layers", "copy_hidden"]
    assert not Lowered(blueprint, "copy_hidden", BUCKETS[-1]).collectives()
    assert Lowered(blueprint, "table_rows", 2048).collectives() == {"all-reduce": 1}
