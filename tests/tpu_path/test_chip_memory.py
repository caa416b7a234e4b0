"""Each kernel's blocks fit the chip's own memories, by arithmetic. Lowering would not notice if they did not."""

from dataclasses import replace

import jax
import pytest
import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.ir import closed
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.ops import Op
from optimum_tpu.kernels.attention import tpu as tpu_attention
from optimum_tpu.loading import memory
from optimum_tpu.slices import GENERATIONS, vmem_bytes
from optimum_tpu.tools.bench.shapes import shape_config
from tests.tpu_path.audit import blueprint_for
from tests.tpu_path.chip_memory import assert_kernels_fit, assert_step_fits, chip_of
from tests.tpu_path.lowered import SLICES, Lowered, lowered_for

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
    assert_step_fits(step)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kv_heads", [1, 3, 8, 12, 32])
def test_any_heads_lower_and_fit_the_smallest_vmem(kv_heads, dtype):
    v4, table = GENERATIONS[0], (256, 512)
    for group, size in [(1, 128), (1, 64), (3, 128), (7, 64), (8, 80), (16, 128), (16, 256)]:
        layer = Attention(kv_heads * group, kv_heads, size, size, dtype, scale=0.1)
        if layer.heads <= 128 and tpu_attention.serves(layer):
            q = b.placeholder("q", (512, layer.heads, size), dtype)
            cache = b.placeholder("cache", (64, 128, *tpu_attention.row_shape(layer)), dtype)
            kv = b.placeholder("kv", (512, kv_heads, size), dtype)
            batch = [b.placeholder("", shape, torch.int32) for shape in Batch.shapes(512, *table)]
            result, _ = b.mix_with_state(replace(layer, writes=False), (q, kv, kv), q.type, [cache], batch)
            traced, _ = lowered_for(v4, 1, closed(result))
            assert assert_kernels_fit(traced, v4) == 2


def test_a_block_too_large_is_seen(monkeypatch, retraced):
    fitting = tpu_attention.Blocks.fitting
    monkeypatch.setattr(tpu_attention.Blocks, "fitting", lambda *arguments: replace(fitting(*arguments), keys=4096))
    with pytest.raises(AssertionError, match="too much VMEM"):
        assert_step_fits(largest_step(LLAMA, "v4-8"))


def test_a_page_table_too_large_is_seen(monkeypatch):
    monkeypatch.setattr(memory, "_TABLE_ENTRIES", 2**18)
    with pytest.raises(AssertionError, match="too much SMEM"):
        assert_step_fits(largest_step(LLAMA, "v5e-8", max_batch_size=512))


def test_a_long_prompt_reads_its_keys_few_times():
    """The kernel reads all of a sequence's keys again for each block of queries."""
    step = largest_step(LLAMA, "v6e-4")
    (layer,) = {node.settings.layer for node in step.graph.find(Op.MIX_WITH_STATE)}
    blocks = tpu_attention.Blocks.fitting(tpu_attention._PROMPT_QUERIES, layer, vmem_bytes("TPU v6 lite"))
    assert blocks.queries >= 256 and blocks.keys >= 1024
