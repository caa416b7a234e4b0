"""What only this runtime can get wrong. The parity and engine tests run on it too, with `--runtime torch_xla`."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.errors import DeviceError, UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.settings import Weight
from optimum_tpu.loading import load as loading
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.runtimes.jax.runtime import JaxRuntime, mesh_of
from tests.models import SMALL_LIMITS, logit_error, padded, prompts, reference
from tests.runtimes.running import computed

pytestmark = pytest.mark.skipif("config.getoption('runtime') != 'torch_xla'", reason="needs --runtime torch_xla")
GREEDY = {"do_sample": False, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def opened():
    return open_runtime("torch_xla", None)


@pytest.fixture(scope="module")
def sharded(accelerate, llama, opened):
    """On all the devices that there are."""
    return accelerate(llama, tensor_parallel=opened.devices)


def sample(model, seed):
    """The tokens and logprobs of one request that needs every stage of the sampler."""
    filters = {"top_k": 50, "top_p": 0.95, "typical_p": 0.95, "repetition_penalty": 1.2, "logit_bias": {5: 1.0}}
    request = Request(prompts(8, seed=seed)[0], 24, Sampling(1.3, seed=seed, **filters), logprobs=3)
    return [token for update in model._loaded.engine.stream([request]) for token in update.scored_tokens()]


def on_jax(monkeypatch, module, **options):
    """This JAX is too old for the JAX runtime to be offered, but a small model on one CPU device runs."""
    with monkeypatch.context() as patch:
        patch.setattr(loading, "open_runtime", lambda *_: JaxRuntime(mesh_of(jax.devices("cpu")[:1])))
        return AutoModelForCausalLM.from_model(module, **SMALL_LIMITS | options)


def test_a_seed_draws_the_same_tokens_as_on_jax(sharded, llama, monkeypatch):
    ours, theirs = sample(sharded, 1), sample(on_jax(monkeypatch, llama), 1)
    assert [token.id for token in ours] == [token.id for token in theirs]
    assert len({token.id for token in ours}) > 12
    for name in ("logprob", "top"):
        np.testing.assert_allclose(*([getattr(token, name) for token in run] for run in (ours, theirs)), atol=1e-4)


def test_once_warm_nothing_is_traced_or_compiled_or_left_to_the_cpu(sharded):
    from torch_xla.debug import metrics

    sample(sharded, 2)
    assert metrics.executed_fallback_ops() == []
    metrics.clear_all()
    tokens = sample(sharded, 3)
    assert metrics.metric_data("RunCachedGraphInputData")[0] > len(tokens)
    assert metrics.metric_data("CompileTime") is None
    assert metrics.executed_fallback_ops() == []
    operators = {name for name in metrics.counter_names() if name.startswith(("xla::", "aten::"))}
    assert operators <= {"xla::_to_copy", "xla::_to_cpu"}  # reading the results


def test_a_step_writes_each_cache_where_it_lies(sharded, opened):
    from torch_xla import _XLAC

    sample(sharded, 4)
    programs = sharded._loaded.engine.executor.programs
    before = {name: array for name, array in programs.arrays.items() if name.startswith("cache")}
    addresses = {} if opened.mesh.spmd else {name: _XLAC._unsafe_buffer_pointer(x) for name, x in before.items()}
    sample(sharded, 5)
    assert len(before) == 2
    assert {name: _XLAC._unsafe_buffer_pointer(programs.arrays[name]) for name in addresses} == addresses
    for array in before.values():
        with pytest.raises(RuntimeError, match="HasValue"):  # its buffer is gone
            _XLAC._get_local_shards([array]) if opened.mesh.spmd else array.cpu()


def test_experts_equal_the_reference(accelerate, opened):
    module = reference("mixtral", layers=1)
    assert logit_error(accelerate(module, tensor_parallel=opened.devices), module, (8,), 1) < 1e-5


@pytest.mark.parametrize(("options", "error"), [({"quantize": "int8"}, 1e-5), ({"dtype": "bfloat16"}, 5e-2)], ids=str)
def test_narrow_weights_give_the_logits_that_jax_gives(accelerate, opened, monkeypatch, options, error):
    module, ids = reference("mixtral" if "quantize" in options else "llama", layers=1), torch.tensor(prompts(8))
    ours = accelerate(module, tensor_parallel=opened.devices, **options)(ids).logits
    theirs = on_jax(monkeypatch, module, **options)(ids).logits
    assert (ours - theirs).abs().max() < error * theirs.abs().max()
    assert (ours - module(ids).logits).abs().max() > 1e-3


def test_an_output_may_be_an_input_a_constant_or_another_output(opened):
    x = b.placeholder("x", (3,), torch.int32)
    constant = b.indices((4, 5, 6))
    total = b.pointwise(Op.ADD, x, constant)
    graph = Graph((b.placeholder("unused", (1,), torch.int32), x), (x, constant, total, total))
    results = computed(opened, graph, np.zeros(1, np.int32), np.array([1, 2, 3], np.int32))
    assert [result.tolist() for result in results] == [[1, 2, 3], [4, 5, 6], [5, 7, 9], [5, 7, 9]]


def test_the_operators_that_torch_xla_gets_wrong_equal_pytorchs(opened):
    x = torch.tensor([[1, torch.nan, 2], [-torch.inf] * 3, [torch.inf] * 3, [torch.nan] * 3, [0, 3, 3]]).repeat(1, 40)
    n = torch.tensor([2**30 + 1, -(2**30) - 1, 7], dtype=torch.int32)
    floats, integers = b.placeholder("x", x.shape, x.dtype), b.placeholder("n", n.shape, n.dtype)
    outputs = (
        *(b.reduce(op, floats, 1) for op in (Op.AMAX, Op.AMIN, Op.ARGMAX)),
        b.pointwise(Op.FLOOR_DIVIDE, integers, 3),
    )
    results = computed(opened, Graph((floats, integers), outputs), x, n)
    for result, expected in zip(results, (x.amax(1), x.amin(1), x.argmax(1), n // 3), strict=True):
        np.testing.assert_array_equal(result.ravel(), expected)


def test_a_failed_trace_leaves_nothing_for_the_callers_sync(opened):
    import torch_xla

    x = b.placeholder("x", (3,), torch.float32)
    unplaced = Node(Op.WEIGHT, (), x.type, Weight("unplaced", trained=True))  # which no runtime can compute
    with pytest.raises(NotImplementedError, match="WEIGHT") as _kept:
        opened.compile(Graph((x,), (b.pointwise(Op.ADD, b.pointwise(Op.NEG, x), unplaced),)))
    pending = torch.ones(2, device="xla") * 3
    torch_xla.sync(wait=True)
    assert pending.tolist() == [3, 3]


def test_a_module_in_training_on_the_device_is_copied_and_left_alone(accelerate, llama, opened):
    import torch_xla

    module, batch = copy.deepcopy(llama).to("xla").train(), padded(prompts(8))
    module.lm_head.weight.neg_()  # still pending, as after an optimizer's step
    model = accelerate(module, tensor_parallel=opened.devices)
    tokens = model.generate(**batch, **GREEDY)
    torch_xla.sync(wait=True)
    assert module.training and module.device.type == "xla"
    assert torch.equal(module.lm_head.weight.cpu(), -llama.lm_head.weight)
    assert torch.equal(tokens, module.cpu().eval().generate(**batch, **GREEDY))
    assert torch.equal(tokens, model.generate(**batch, **GREEDY))


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("process_count", 2, "multi-host"),
        ("device_type", "NEURON", "NEURON"),
        ("global_runtime_device_count", 3, "tensor_parallel must divide the 3 devices"),
    ],
)
def test_what_cannot_run_is_refused_by_name(opened, monkeypatch, target, value, message):
    monkeypatch.setattr("torch_xla.runtime.is_spmd", lambda: True)
    monkeypatch.setattr(f"torch_xla.runtime.{target}", lambda: value)
    with pytest.raises(UnsupportedError, match=message):
        open_runtime("torch_xla", 2)


def test_too_many_devices_and_forced_bfloat16_are_refused(opened, monkeypatch):
    with pytest.raises(DeviceError, match=f"only {opened.devices} cpu devices"):
        open_runtime("torch_xla", 64)
    monkeypatch.setenv("XLA_USE_BF16", "1")
    with pytest.raises(UnsupportedError, match="XLA_USE_BF16"):
        open_runtime("torch_xla", None)


BUSY_PROCESS = """
import numpy as np, pytest, torch, torch_xla
from optimum_tpu.errors import DeviceError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph
from optimum_tpu.graph.ops import Op
from optimum_tpu.runtimes import open_runtime

own = torch.ones(2).to("xla")
with pytest.raises(DeviceError, match="use_spmd"):
    open_runtime(None, 2)
runtime, x = open_runtime(None, None), b.placeholder("x", (2,), torch.float32)
assert (runtime.name, runtime.devices, torch_xla.runtime.is_spmd()) == ("torch_xla", 1, False)
program = runtime.compile(Graph((x,), (b.pointwise(Op.NEG, x),)))
assert (own.cos().cpu() < own.sin().cpu()).all()  # two graphs, which fill the cache
assert runtime.read(program(runtime.upload(x, np.ones(2, np.float32)))[0]).tolist() == [-1, -1]
"""


def test_a_process_that_has_tensors_keeps_its_mode_and_may_evict_our_programs(need_devices):
    need_devices(2)
    env = {name: value for name, value in os.environ.items() if name != "XLA_USE_SPMD"}
    command, root = [sys.executable, "-c", BUSY_PROCESS], Path(__file__).parents[2]
    run = subprocess.run(
        command, cwd=root, env=env | {"XLA_COMPILATION_CACHE_SIZE": "2"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "runs on one of" in run.stderr
