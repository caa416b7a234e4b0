"""torch_xla traces a step for a TPU. Where libtpu is installed, its HLO also goes through the TPU's compiler."""

import re
from math import prod

import numpy as np
import pytest
import torch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.executor.stages import Stages
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.capture.capture import capture
from optimum_tpu.graph.passes.narrow_cache import narrow_cache
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.passes.state import find_layout
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.runtimes.jax.absent import AbsentSlice
from optimum_tpu.slices import Slice
from tests.models import small_config

pytestmark = pytest.mark.skipif("config.getoption('runtime') != 'torch_xla'", reason="needs --runtime torch_xla")
V5E = Target("tpu", "TPU v5 lite")
SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 4}


@pytest.fixture(scope="module")
def mesh():
    return open_runtime("torch_xla", None).mesh


def stages_of(model_type, devices, rounding=None, cache_dtype=None):
    module = skeleton.from_config(small_config(model_type, **SIZES, head_dim=128), torch.bfloat16, False)
    graph = narrow_cache(capture(module), cache_dtype) if cache_dtype else capture(module)
    parts = Parts.of(graph, devices, rounding=rounding)

    def state_of(layer):
        return dispatch.mixer_of(layer, V5E).state(layer)

    layout = find_layout(parts.layers, state_of)
    pages = {"page_size": 128, "pool_pages": (1000,) * len(layout.pools), "tables": layout.tables}
    return Stages(parts, Limits(parts.vocab_size, 1024, 8, 512, devices=devices, min_step_tokens=16, **pages), state_of)


def traced_for_a_tpu(graph, mesh):
    """Returns the computation, and which of the graph's inputs it takes."""
    from jaxlib import _jax
    from torch_xla import _XLAC

    from optimum_tpu.runtimes.torch_xla.program import traced

    with traced(graph, V5E, mesh) as (outputs, order):
        return _jax.XlaComputation(_XLAC._get_xla_tensors_hlo_proto(outputs)), order


def compiled_for_a_tpu(graph, mesh):
    """With the options that torch_xla passes. Its dump lacks the donors, so they are marked again."""
    pytest.importorskip("libtpu")
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context
    from jaxlib import _jax, xla_client

    computation, order = traced_for_a_tpu(graph, mesh)
    with make_ir_context():
        module = ir.Module.parse(_jax.mlir.xla_computation_to_mlir_module(computation))
        main = ir.SymbolTable(module.operation)["main"]
        donor = {"jax.buffer_donor": ir.BoolAttr.get(True)}
        main.arg_attrs = [ir.DictAttr.get(donor if graph.inputs[i] in graph.donated else {}) for i in order]
    devices = list(AbsentSlice(Slice.named("v5e-4"), mesh.total).compiler().mesh.devices.flat)
    options = xla_client.CompileOptions()
    options.num_partitions, build = mesh.total, options.executable_build_options
    build.use_spmd_partitioning, build.allow_spmd_sharding_propagation_to_output = mesh.spmd, [True]
    build.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id for device in devices]]))
    program = devices[0].client.compile(str(module).encode(), xla_client.DeviceList(tuple(devices)), options)
    return program.hlo_modules()[0].to_string()


@pytest.mark.parametrize(("model_type", "tokens"), [("llama", 32), ("mixtral", 512)])
def test_a_step_is_traced_with_the_tpu_s_kernels(mesh, model_type, tokens):
    graph = stages_of(model_type, mesh.devices).build("layers", tokens).graph
    text = traced_for_a_tpu(graph, mesh)[0].as_hlo_text()
    assert text.count('custom_call_target="tpu_custom_call"') == (2 if tokens == 32 else 4)
    assert ("ragged_dot_tiling" in text) == (model_type == "mixtral")


@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e4m3fn, "f8e4m3fn"), (torch.float8_e5m2, "f8e5m2")])
def test_a_step_is_traced_with_an_8_bit_cache(mesh, dtype, name):
    graph = stages_of("llama", mesh.devices, cache_dtype=dtype).build("layers", 32).graph
    lines = traced_for_a_tpu(graph, mesh)[0].as_hlo_text().splitlines()
    assert sum("tpu_custom_call" in line and name in line for line in lines) == 2


@pytest.mark.parametrize(("model_type", "rounding"), [("llama", None), ("mixtral", "int8"), ("mixtral", "int4")])
def test_a_step_uses_the_tpu_kernel_and_never_copies_the_cache(mesh, model_type, rounding):
    graph = stages_of(model_type, mesh.devices, rounding).build("layers", 32).graph
    text = compiled_for_a_tpu(graph, mesh)
    cache = str(list(graph.donated[0].shape)).replace(" ", "")
    assert sum("tpu_custom_call" in line and cache in line for line in text.splitlines()) == 2
    assert ("ragged-dot" in text) == (model_type == "mixtral")
    assert re.findall(r"\{(\d+)\}: \(\d+, \{\}, may-alias\)", text) == ["0", "1", "2"]  # caches, hidden states
    copies = re.findall(r" = \w+\[([\d,]+)\]\S* (?:copy|transpose|all-gather)\(", text)
    assert max(prod(map(int, shape.split(","))) for shape in copies) < prod(graph.donated[0].shape)
    assert "all-gather" not in text
    assert len(re.findall(r" all-reduce(?:-start)?\(", text)) == (5 if mesh.devices > 1 else 0)


@pytest.mark.parametrize("stage", ["head", "sample", "sample_shortlist"])
def test_the_samplers_collectives_compile(mesh, stage):
    text = compiled_for_a_tpu(stages_of("llama", mesh.devices).build(stage, 8 if mesh.devices > 1 else 4).graph, mesh)
    assert bool(re.search("all-(gather|to-all|reduce)", text)) == (mesh.devices > 1)
