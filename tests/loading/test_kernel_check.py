"""The check at load runs on the runtime under test. On a CPU it compares the portable path with itself."""

import pytest

from optimum_tpu.graph.layers import kernel_layers
from optimum_tpu.loading import kernel_check
from tests.models import reference


@pytest.mark.parametrize("devices", [1, 2], ids=["whole", "sharded"])
def test_attention_and_experts_pass(accelerate, devices):
    model = accelerate(reference("mixtral", layers=1), tensor_parallel=devices, max_total_tokens=40)
    blueprint = model._loaded.blueprint
    layers = kernel_layers(blueprint.parts.layers)
    problems = kernel_check._try(layers, blueprint.runtime, blueprint.limits, gather=lambda value: [value])
    assert list(problems.values()) == [None] * 3
