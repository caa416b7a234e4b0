"""Each kernel equals dense NumPy. On a CPU the GPU's are interpreted here, and the TPU's in `tests/tpu_path`."""

import re
from dataclasses import replace
from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.layers import GroupedProduct
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.kernels import check, products
from optimum_tpu.kernels.attention import gpu_blocks, tpu_steps, writes
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.kernels.tiles import tiles

PLAIN = Attention(heads=4, kv_heads=2, key_size=64, value_size=64, dtype=torch.float32, scale=0.125)
LAYERS = {
    "plain": PLAIN,
    "window and cap": replace(PLAIN, window=20, softcap=2.0, key_size=128, value_size=128),
    "a window wider than a tile": replace(PLAIN, window=120),
    "odd heads, wide keys": replace(PLAIN, heads=9, kv_heads=3, key_size=48, value_size=24),
    "sinks and chunks": replace(PLAIN, sinks=True, chunk=24),
    "bfloat16": replace(PLAIN, dtype=torch.bfloat16, heads=8, key_size=128, value_size=128),
    "keys of 192": replace(PLAIN, key_size=192, value_size=128),
    "a latent": replace(PLAIN, kv_heads=1, key_size=56, value_size=48, values_in_keys=True),
    "8 bits": replace(PLAIN, dtype=torch.bfloat16, cache_dtype=torch.float8_e4m3fn),
}
MIXED = [(300, 301), (0, 1), (15, 16), (130, 171), (63, 64), (0, 17)]
STEPS = [(name, MIXED, 64) for name in LAYERS] + [("plain", [(200, 201)], 1), ("plain", [(5, 6), (150, 152)], 4)]


def platform_or_skip(platform):
    if jax.default_backend() not in ("cpu", platform):
        pytest.skip("another platform's kernel")
    return jax.default_backend() == platform


def gpu_kernel(name):
    pytest.importorskip("jax.experimental.pallas.triton", reason="this JAX is too new for a GPU")
    return import_module(f"optimum_tpu.kernels.{name}.gpu")


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize(("name", "spans", "tokens"), STEPS, ids=[f"{name}-{tokens}" for name, _, tokens in STEPS])
def test_paged_attention_equals_dense_attention(platform, name, spans, tokens, rounding):
    layer, attend, page_size = LAYERS[name], None, 128 if platform_or_skip(platform) and platform != "cpu" else 16
    if jax.default_backend() == "cpu" and platform == "gpu":
        attend = partial(gpu_kernel("attention").attend, interpret=True)
    if jax.default_backend() == "cpu" and platform == "tpu":  # its writes by page, under the portable path
        layer = replace(layer, tuned=False)
    target = Target(platform, jax.devices()[0].device_kind)
    error = check.attention_error(layer, target, spans, tokens, page_size, attend)
    assert error < (rounding if layer.dtype == torch.float32 else 3e-2)


LONG = replace(PLAIN, dtype=torch.bfloat16, kv_heads=1, key_size=16, value_size=16, scale=0.25)
LONG_LAYERS = {
    "plain": LONG,
    "a window and sinks": replace(LONG, window=4100, sinks=True),
    "8 bits": replace(LONG, cache_dtype=torch.float8_e5m2),
    "scores far above the first ones": replace(LONG, scale=20.0),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LONG_LAYERS)
def test_a_long_chunk_in_a_launch_of_its_own_equals_dense_attention(name, monkeypatch):
    gpu, layer, target = gpu_kernel("attention"), LONG_LAYERS[name], Target("gpu", "NVIDIA H100")
    monkeypatch.setattr(gpu_blocks, "_BLOCKS", 8)  # so that one head fills the GPU

    def attend(q, cache, batch, *rest):
        launches = str(jax.make_jaxpr(lambda q: gpu.attend(q, cache, batch, *rest))(q)).count("pallas_call")
        _, (_, _, counts) = gpu._long_chunk_apart(tiles(batch.starts, 512, 16), batch, layer, 64)
        assert launches == 2 and counts.sum() == 470
        return gpu.attend(q, cache, batch, *rest, interpret=not platform_or_skip("gpu"))

    assert check.attention_error(layer, target, [(70, 71), (4000, 4470), (0, 9)], 512, 64, attend) < 3e-2


def lowered_for_a_gpu(function, *shapes):
    card = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        return jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",))


def offset_types(function, shapes, element, monkeypatch):
    """Lowers for a GPU, and returns the types of the offsets that its kernels add to pointers to `element`."""
    lowering, texts = import_module("jax._src.pallas.triton.lowering"), []
    lower = lowering.lower_jaxpr_to_triton_module

    def noted(*arguments, **keywords):
        result = lower(*arguments, **keywords)
        texts.append(str(result.module))
        return result

    monkeypatch.setattr(lowering, "lower_jaxpr_to_triton_module", noted)
    lowered_for_a_gpu(function, *shapes)
    return set(re.findall(rf"tt\.addptr.*ptr<{element}>>, tensor<[\dx]+(i\d+)>", "".join(texts)))


@pytest.mark.parametrize(("gibibytes", "offsets"), [(1, "i32"), (3, "i64")])
def test_gpu_kernels_reach_all_of_a_large_array_of_bytes(gibibytes, offsets, runtime, monkeypatch):
    if runtime != "jax":
        pytest.skip("torch_xla runs no GPU kernel")
    attention, experts, shaped = gpu_kernel("attention"), gpu_kernel("experts"), jax.ShapeDtypeStruct
    attend = partial(attention.attend, extras={}, layer=LAYERS["8 bits"], target=Target("gpu", "NVIDIA H100"))
    batch = Batch(*(shaped(shape, jnp.int32) for shape in Batch.shapes(4, 4, 8)))
    cache = shaped((gibibytes * 2**16, 64, 256), jnp.float8_e4m3fn)
    assert offset_types(attend, (shaped((4, 4, 64), jnp.bfloat16), cache, batch), "f8E4M3FN", monkeypatch) == {offsets}

    weight = shaped((gibibytes * 64, 4096, 4096), jnp.int8)
    inputs = (shaped((8, 4096), jnp.bfloat16), weight, shaped((4, 2), jnp.int32))
    assert offset_types(partial(experts.grouped_product, dtype=jnp.bfloat16), inputs, "i8", monkeypatch) == {offsets}


@pytest.mark.parametrize("write", [writes.write_by_token, writes.write_by_page])
@pytest.mark.parametrize(
    ("tokens", "sequences"), [(1, 1), (4, 1), (16, 3), (32, 1), (32, 2), (64, 5), (128, 4), (128, 50)]
)
def test_a_write_changes_its_tokens_places_and_no_others(write, tokens, sequences):
    random, page_size = np.random.default_rng(0), 8
    for _ in range(20):
        count = random.integers(1, sequences + 1)
        sizes = np.where(random.random(count) < 0.5, 1, random.integers(1, tokens // count + 1, count))
        spans = [(start, start + size) for start, size in zip(random.integers(0, 24, count), sizes)]
        table = random.permutation(sequences * 19).reshape(sequences, -1)
        before, rows = (random.random((*shape, 2), np.float32) for shape in ((table.size, page_size), (tokens,)))
        places = [(pages[at // page_size], at % page_size) for pages, span in zip(table, spans) for at in range(*span)]
        expected = before.copy()
        for place, row in zip(places, rows):
            expected[place] = row
        batch = Batch.of(spans, tokens, table, page_size, table.size)
        np.testing.assert_array_equal(write(before, rows, batch), expected)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("tokens", [4, 80])
def test_experts_multiply_only_the_rows_routed_to_them(platform, tokens, monkeypatch, rounding):
    if not platform_or_skip(platform):
        if platform == "gpu":
            kernel = gpu_kernel("experts")
            monkeypatch.setattr(kernel, "grouped_product", partial(kernel.grouped_product, interpret=True))
        if platform == "tpu":  # on a CPU it is dense, and would read the expert that holds NaN
            dense = jax.lax.ragged_dot
            monkeypatch.setattr(jax.lax, "ragged_dot", lambda rows, w, *rest: dense(rows, jnp.nan_to_num(w), *rest))
    size = (256, 384) if jax.default_backend() == "tpu" else (72, 136)
    layer = GroupedProduct(6, *size, 2, torch.float32)
    assert check.experts_error(layer, platform, tokens) < rounding


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("inputs", [384, 2048])  # a GPU splits the longer sums
def test_a_product_sums_in_float32_in_every_platforms_form(platform, rows, dtype, inputs):
    platform_or_skip(platform)
    random = np.random.default_rng(0)
    x, weight = random.integers(0, 100, (1, rows, inputs)), random.integers(0, 100, (24, inputs))
    ours = products.linear(platform, jnp.asarray(x, dtype), jnp.asarray(weight, dtype), jnp.float32)
    np.testing.assert_array_equal(ours, x @ weight.T)


def test_a_window_layer_is_handed_only_the_pages_of_its_window():
    table = np.arange(128).reshape(2, 64)
    batch = tpu_steps.visible_pages(Batch.of([(1000, 1001)], 16, table, 16, 128), 16, replace(PLAIN, window=32))
    assert batch.table[0].tolist() == [60, 61, 62, 63]
    assert batch.lengths[0] == 1001 - 60 * 16


def test_tiles_cover_every_row_once_within_its_run():
    random = np.random.default_rng(0)
    for _ in range(30):
        starts = np.array([0, *np.sort(random.integers(0, 41, 5))])
        run, first, count = np.asarray(tiles(jnp.asarray(starts), 40, 8))
        rows = [(r, row) for r, start, n in zip(run, first, count) for row in range(start, start + n)]
        assert rows == [(r, row) for r in range(5) for row in range(starts[r], starts[r + 1])]
