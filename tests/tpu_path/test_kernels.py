"""The TPU's own attention kernel, interpreted, equals dense NumPy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optimum_tpu.graph.mixing import Attention
from optimum_tpu.kernels import check
from optimum_tpu.kernels.attention import tpu as tpu_attention
from tests.tpu_path.interpreter import V5E, interpreting

PLAIN = Attention(heads=4, kv_heads=2, key_size=128, value_size=128, dtype=torch.float32, scale=0.09)
HALF = replace(PLAIN, dtype=torch.bfloat16)
LAYERS = {
    "plain": PLAIN,
    "bfloat16": HALF,
    "narrow heads that share a slot": replace(HALF, heads=9, kv_heads=3, key_size=64, value_size=64),
    "keys wider than values": replace(PLAIN, key_size=48, value_size=24),
    "one wide head": replace(HALF, kv_heads=1, key_size=256, value_size=256),
    "two blocks of heads": replace(PLAIN, heads=16, kv_heads=8),
    "two blocks of heads, with padded groups": replace(PLAIN, heads=8, kv_heads=8),
    "groups of three": replace(PLAIN, heads=15, kv_heads=5),
    "window and cap": replace(PLAIN, window=20, softcap=2.0),
}
MIXED = [(300, 301), (0, 1), (110, 151), (127, 128), (0, 17)]
STEPS = {
    "one token": ([(200, 201)], 16),
    "more decodes than a block of queries": ([(7 * i, 7 * i + 1) for i in range(35)], 64),
    "several blocks of keys": ([(2100, 2101), (1000, 1030)], 32),
    "a large step of prompts alone": ([(900, 1200), (0, 70)], 512),
    "a large step with one decode": ([(500, 501), (0, 300)], 512),
    "a large step with more decodes than a page": ([*((i, i + 1) for i in range(20)), (40, 300), (9, 10)], 512),
    "a large step of decodes alone": ([(130, 131), (0, 1), (40, 41)], 512),
}


def error(layer, spans, tokens, page_size=128, attend=None):
    assert tpu_attention.serves(layer)
    with interpreting():
        return check.attention_error(layer, V5E, spans, tokens, page_size, attend)


@pytest.mark.parametrize("name", LAYERS)
def test_every_shape_of_layer(name, launches):
    layer = LAYERS[name]
    assert error(layer, MIXED, 64) < (1e-5 if layer.dtype == torch.float32 else 3e-2)
    assert len(launches) == 1


@pytest.mark.parametrize("name", STEPS)
def test_every_shape_of_step(name, launches):
    spans, tokens = STEPS[name]
    assert error(PLAIN, spans, tokens, page_size=16 if "page" in name else 128) < 1e-5
    assert len(launches) == (2 if "large" in name else 1)


@pytest.mark.parametrize("tokens", [64, 512])
def test_a_window_far_into_a_sequence(tokens, launches):
    spans = [(1500, 1501), (30, 31), (1200, 1200 + tokens - 9)]
    assert error(replace(PLAIN, window=150), spans, tokens) < 1e-5 and launches


def test_a_wrong_page_table_is_seen(launches):
    def attend(q, cache, batch, *rest):
        return tpu_attention.attend(q, cache, batch._replace(table=batch.table[:, [1, 0, 2]]), *rest)

    assert not error(PLAIN, MIXED, 64, attend=attend) < 0.1


def test_a_race_is_seen(launches):
    def reads_before_the_copy_is_done(x_ref, out_ref, buffer, semaphore):
        copy = pltpu.make_async_copy(x_ref, buffer, semaphore)
        copy.start()
        out_ref[...] = buffer[...]
        copy.wait()

    x = jnp.ones((8, 128))
    with interpreting():
        kernel = pl.pallas_call(
            reads_before_the_copy_is_done,
            out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
            in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
            scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
        )
        np.asarray(kernel(x))
    assert launches.pop().races_found
