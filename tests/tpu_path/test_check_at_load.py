"""A tuned kernel that is wrong or does not compile costs speed and a warning, and never a token."""

import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
import torch

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.graph.layers import kernel_layers
from optimum_tpu.graph.ops import Op
from optimum_tpu.kernels.attention import tpu as tpu_attention
from optimum_tpu.kernels.attention import tpu_flat
from optimum_tpu.kernels.experts import tpu as tpu_experts
from optimum_tpu.kernels.quantized import tpu as tpu_quantized
from optimum_tpu.loading import kernel_check, verdicts
from optimum_tpu.loading.verdicts import Verdict
from optimum_tpu.options import LoadOptions
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools import doctor
from tests.models import padded, prompts, reference
from tests.runtimes.hosts.threads import on_each, three_hosts
from tests.server.harness import Client
from tests.tpu_path.audit import blueprint_for
from tests.tpu_path.interpreter import InterpretedTpu

pytestmark = pytest.mark.usefixtures("on_a_tpu")
LIMITS = {"tensor_parallel": 1, "max_step_tokens": 16, "max_batch_size": 4, "max_total_tokens": 200}
ATTEND, GROUPED_PRODUCT = tpu_attention.attend, tpu_experts.grouped_product


def swaps_two_pages(q, cache, batch, *rest):
    return ATTEND(q, cache, batch._replace(table=batch.table[:, ::-1]), *rest)


def misses_the_newest_key(q, cache, batch, *rest):
    return ATTEND(q, cache, batch._replace(lengths=jnp.maximum(batch.lengths - 1, jnp.diff(batch.starts))), *rest)


def spoils_one_number(*arguments):
    return ATTEND(*arguments).at[3, 1, 2].set(jnp.nan)


def does_not_compile(*arguments):
    """It traces and lowers, and the CPU's compiler refuses it."""
    out = ATTEND(*arguments)
    return jax.ffi.ffi_call("tpu_custom_call", jax.ShapeDtypeStruct(out.shape, out.dtype))(out)


@pytest.fixture(scope="module")
def small():
    return reference("llama", layers=1)


def verdicts_of(module, **options):
    """Loads the model, and holds its tokens against transformers'."""
    model, batch = AutoModelForCausalLM.from_model(module, runtime="jax", **LIMITS | options), padded(prompts(3, 19))
    assert torch.equal(model.generate(**batch, max_new_tokens=4), module.generate(**batch, max_new_tokens=4))
    return model._loaded.blueprint.verdicts


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == kernel_check.__name__ and record.levelno > 20]


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (swaps_two_pages, "gives numbers that are not finite"),
        (misses_the_newest_key, "differs from the portable path by"),
        (spoils_one_number, "gives numbers that are not finite"),
        (does_not_compile, "does not compile (JaxRuntimeError: NOT_FOUND"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_faulty_attention_kernel_is_replaced(small, monkeypatch, caplog, kernel, cause):
    monkeypatch.setattr(tpu_attention, "attend", kernel)
    (verdict,), (warning,) = verdicts_of(small), warnings(caplog)
    assert (
        cause in verdict.problem and f"TPU kernel for attention (4 heads of 16, 2 cached, float32) {cause}" in warning
    )


def test_so_is_the_flat_kernel(monkeypatch, caplog):
    def forgets_the_sinks(q, cache, batch, extras, layer, target):
        return attend(q, cache, batch, {}, replace(layer, sinks=False), target)

    attend = tpu_flat.attend
    monkeypatch.setattr(tpu_flat, "attend", forgets_the_sinks)
    verdicts_of(reference("gpt_oss", layers=1), max_total_tokens=32)
    (warning,) = warnings(caplog)
    assert "the flat TPU kernel for attention" in warning and "sinks) differs from the portable path" in warning


def test_only_the_layers_that_fail_are_replaced_with_one_warning(monkeypatch, caplog, launches):
    def takes_the_next_expert(rows, weight, *rest):
        return GROUPED_PRODUCT(rows, jnp.roll(weight, 1, 0), *rest)

    monkeypatch.setattr(tpu_experts, "grouped_product", takes_the_next_expert)
    attention, *experts = sorted(verdicts_of(reference("mixtral", layers=1), max_total_tokens=32), key=str)
    assert attention.problem is None and len(launches) > 3  # the check's own
    (warning,) = warnings(caplog)
    assert len(experts) == 2 and all(verdict.problem and str(verdict) in warning for verdict in experts)


@pytest.mark.parametrize(("quantize", "kernels"), [(None, 3), ("int8", 3), ("int4", 5)])
def test_sound_kernels_pass_in_bfloat16(quantize, kernels, caplog):
    options = LIMITS | {"dtype": "bfloat16", "quantize": quantize, "max_total_tokens": 32}
    model = AutoModelForCausalLM.from_model(reference("mixtral", layers=1), runtime="jax", **options)
    assert [verdict.problem for verdict in model._loaded.blueprint.verdicts] == [None] * kernels
    assert not warnings(caplog)


def test_a_quantized_kernel_that_is_wrong_is_replaced(monkeypatch, caplog):
    def drops_the_zeros(layer, arrays, *rest):
        return product(layer, arrays | {"zeros": 0 * arrays["zeros"]}, *rest)

    product = tpu_quantized.product
    monkeypatch.setattr(tpu_quantized, "product", drops_the_zeros)
    options = LIMITS | {"quantize": "int4", "max_total_tokens": 32}
    module = reference("llama", layers=1)
    model = AutoModelForCausalLM.from_model(module, runtime="jax", **options)
    (warning,) = warnings(caplog)
    assert "int4 in groups of 64) differs from the portable path" in warning
    assert not any(node.settings.tuned for node in model._loaded.blueprint.parts.layers.find(Op.QUANTIZED_LINEAR))


def test_portable_asks_for_no_tuned_kernel(small, launches, caplog):
    assert verdicts_of(small, kernels="portable") == () and not launches and not warnings(caplog)


def test_a_verdict_is_kept_for_its_shapes_and_flags_and_warns_at_every_load(small, monkeypatch, caplog):
    tried, comparison = [], kernel_check.comparison
    monkeypatch.setattr(kernel_check, "comparison", lambda *arguments: tried.append(1) or comparison(*arguments))
    monkeypatch.setattr(tpu_attention, "attend", lambda q, *rest: q)
    first = verdicts_of(small)
    assert verdicts_of(small, cache_tokens=1024) == first and len(tried) == 1 and len(warnings(caplog)) == 2
    verdicts_of(small, max_batch_size=3)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--another_flag")
    verdicts_of(small)
    assert len(tried) == 3


def test_a_failure_of_the_machine_s_is_not_held_against_the_kernel(small, monkeypatch):
    def out_of_memory(*arguments):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    with monkeypatch.context() as patch:
        patch.setattr(kernel_check, "_largest_error", out_of_memory)
        assert "could not be checked (RuntimeError: RESOURCE_EXHAUSTED)" in verdicts_of(small)[0].problem
    assert verdicts_of(small)[0].problem is None


def test_doctor_and_info_show_the_verdict(chat_checkpoint, monkeypatch):
    monkeypatch.setattr(tpu_attention, "attend", lambda q, *rest: q)
    assert not list(doctor.kept_verdicts())
    loaded = AutoModelForCausalLM.from_pretrained(chat_checkpoint, runtime="jax", **LIMITS)._loaded
    (verdict,) = loaded.blueprint.verdicts
    (finding,) = (x for x in doctor.diagnose("jax") if "at load" in x.text)
    assert (finding.level, finding.text) == ("warning", f"at load on TPU v5 lite, {verdict}")
    model = TextModel(loaded, Tokenizer.load(str(chat_checkpoint), LoadOptions()))
    with in_background(Settings(port=0), model) as url:
        (shown,) = Client(url).get("/info").json()["kernels"]
    assert shown == vars(verdict) and "differs from the portable path" in shown["problem"]


@pytest.fixture(scope="module")
def unchecked(small):
    return blueprint_for(small.config, "v5e-1", **LIMITS)


class Host(InterpretedTpu):
    """Its programs only count their calls, and report no error unless the host is given a fault."""

    def __init__(self, fault=None):
        super().__init__(1)
        self.fault, self.started = fault, 0

    def compile(self, graph, autotune):
        is_trial = graph.outputs[0].shape == (1,)
        if is_trial and self.fault == "compile":
            raise RuntimeError("refused")

        def program(*arguments):
            self.started += 1
            return [jnp.full(1, float(self.fault == "run"))]

        return program


@pytest.mark.parametrize(("fault", "cause"), [("compile", "does not compile"), ("run", "differs")])
def test_a_fault_on_one_host_is_every_host_s_verdict(unchecked, fault, cause, monkeypatch):
    blueprint, runtimes = unchecked, [Host(), Host(), Host(fault)]
    (layer,) = layers = kernel_layers(blueprint.parts.layers)
    monkeypatch.setenv("OPTIMUM_TPU_CACHE", "off")
    with three_hosts(monkeypatch) as hosts:
        found = on_each(
            lambda own, host: kernel_check.check_kernels(layers, own, blueprint.limits, host), runtimes, hosts
        )
    assert found[0] == found[1] == found[2] and cause in found[0][layer].problem
    assert len({runtime.started for runtime in runtimes}) == 1


@pytest.mark.parametrize("lacking", [None, 0, 2])
def test_hosts_use_kept_verdicts_only_if_all_have_them(unchecked, lacking, monkeypatch):
    blueprint, runtimes, disks = unchecked, [Host() for _ in range(3)], threading.local()
    layers = kernel_layers(blueprint.parts.layers)

    def check(runtime, host):
        disks.verdict = None if host.rank.index == lacking else Verdict("TPU kernel", "attention", "TPU", "was wrong")
        return kernel_check.check_kernels(layers, runtime, blueprint.limits, host)[layers[0]].problem

    monkeypatch.setattr(verdicts, "kept", lambda key: disks.verdict)
    with three_hosts(monkeypatch) as hosts:
        assert on_each(check, runtimes, hosts) == ["was wrong" if lacking is None else None] * 3
    assert [runtime.started > 0 for runtime in runtimes] == [lacking is not None] * 3
