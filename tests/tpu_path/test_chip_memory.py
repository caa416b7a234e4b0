"""Each kernel's blocks fit the chip's own memories, by arithmetic. Lowering would not notice if they did not."""

from dataclasses import replace

import jax
import pytest

from optimum_tpu.bench.shapes import shape_config
from optimum_tpu.engine import memory
from optimum_tpu.runtimes.kernels import tpu_attention
from optimum_tpu.runtimes.slices import GENERATIONS, vmem_bytes
from tests.architectures.families import real_width_config
from tests.tpu_path.audit import blueprint_for
from tests.tpu_path.chip_memory import assert_kernels_fit, chip_of
from tests.tpu_path.lowered import SLICES, Lowered

LLAMA = shape_config("llama-8b", num_hidden_layers=1)


def largest_step(config, tpu, **options):
    """One device has all the heads, and so the largest blocks."""
    blueprint = blueprint_for(config, tpu, tensor_parallel=1, **options)
    return Lowered(blueprint, "layers", blueprint.limits.token_buckets[-1])


@pytest.fixture
def retraced():
    """JAX must not reuse a trace from before a fault was planted, nor keep one from after."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_the_table_of_chips_has_jax_s_vmem(generation):
    assert vmem_bytes(generation.device_kind) == chip_of(generation).vmem_capacity_bytes


@pytest.mark.parametrize("tpu", SLICES)
def test_llama_8b_at_its_full_length_fits_every_chip(tpu):
    step = largest_step(LLAMA, tpu)
    assert step.attention_kernels() and step.blueprint.limits.max_total_tokens == 131072
    assert_kernels_fit(step)


@pytest.mark.parametrize(
    ("family", "settings", "dtype"),
    [
        ("Llama 2", {}, "float32"),
        ("Qwen 3 MoE", {"num_attention_heads": 64, "num_experts": 8}, "bfloat16"),
        ("StarCoder2", {"num_key_value_heads": 1, "num_attention_heads": 48, "hidden_size": 6144}, "bfloat16"),
        ("Gemma", {"num_key_value_heads": 1}, "bfloat16"),
        ("GPT-2", {"n_embd": 1600, "n_head": 25}, "float32"),
    ],
    ids=["many cached heads", "groups of 16", "one group of 48", "heads of 256", "narrow heads"],
)
def test_the_largest_layers_fit_the_smallest_vmem(family, settings, dtype):
    step = largest_step(real_width_config(family, num_hidden_layers=1, **settings), "v4-8", dtype=dtype)
    assert step.attention_kernels()
    assert_kernels_fit(step)


def test_a_block_too_large_is_seen(monkeypatch, retraced):
    fitting = tpu_attention.Blocks.fitting
    monkeypatch.setattr(tpu_attention.Blocks, "fitting", lambda *arguments: replace(fitting(*arguments), keys=4096))
    with pytest.raises(AssertionError, match="too much VMEM"):
        assert_kernels_fit(largest_step(LLAMA, "v4-8"))


def test_a_page_table_too_large_is_seen(monkeypatch):
    monkeypatch.setattr(memory, "_TABLE_ENTRIES", 2**18)
    with pytest.raises(AssertionError, match="too much SMEM"):
        assert_kernels_fit(largest_step(LLAMA, "v5e-8", max_batch_size=512))


def test_a_long_prompt_reads_its_keys_few_times():
    """The kernel reads all of a sequence's keys again for each block of queries."""
    step = largest_step(LLAMA, "v6e-4")
    (layer,) = {node.attrs["layer"] for node in step.graph.body if node.op == "paged_attention"}
    blocks = tpu_attention.Blocks.fitting(tpu_attention._PROMPT_QUERIES, layer, vmem_bytes("TPU v6 lite"))
    assert blocks.queries >= 256 and blocks.keys >= 1024
