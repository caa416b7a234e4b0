"""Compares the kernels with plain NumPy on a small, awkward step. `doctor` runs this on the device at hand."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from optimum_tpu.graph.batch import Batch, Spans
from optimum_tpu.graph.layers import GroupedProduct
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.attention.mixer import PagedAttention
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.experts import experts_path, routing
from optimum_tpu.kernels.protocol import Platform, Target


def attention_error(
    layer: Attention, target: Target, spans: Spans, tokens: int, page_size: int, attend: Callable | None = None
) -> float:
    """Returns the largest error of a step, over shuffled pages.

    The cache holds NaN where nothing was written, and in the pages that a window or a chunk has left behind.
    """
    mixer = dispatch.mixer_of(layer, target)
    assert isinstance(mixer, PagedAttention)
    random = np.random.default_rng(0)
    dtype = jax_dtype(layer.dtype)
    cache_dtype = jax_dtype(layer.stored_dtype)
    table_rows = len(spans) + 1
    pages_per_sequence = max(stop for _, stop in spans) // page_size + 1
    table = random.permutation(table_rows * pages_per_sequence).reshape(table_rows, -1)

    def normal(*shape: int) -> np.ndarray:
        return random.normal(size=shape).astype(dtype).astype(float)

    # For each sequence: the queries of its chunk, and the keys and values of all its tokens.
    q = [normal(stop - start, layer.heads, layer.key_size) for start, stop in spans]
    k = [normal(stop, layer.kv_heads, layer.key_size) for _, stop in spans]
    v = [x[..., : layer.value_size] if layer.values_in_keys else normal(*x.shape[:2], layer.value_size) for x in k]
    per_head = {"sinks": random.normal(size=layer.heads), "slopes": np.geomspace(0.5, 0.005, layer.heads)}

    def write(cache: Array, step: Spans, step_tokens: int) -> Array:
        keys = _packed([x[start:stop] for x, (start, stop) in zip(k, step)], step_tokens, dtype)
        values = _packed([x[start:stop] for x, (start, stop) in zip(v, step)], step_tokens, dtype)
        return mixer.write(layer, cache, keys, values, Batch.of(step, step_tokens, table, page_size, table.size))

    cache = jnp.full((table.size, page_size, *mixer.path.row_shape(layer)), jnp.nan, cache_dtype)
    earlier = [(0, max(1, start)) for start, _ in spans]
    cache = write(cache, earlier, sum(stop for _, stop in earlier))
    cache = write(cache, spans, tokens)
    cache = cache.at[_freed_pages(layer, spans, table, page_size)].set(jnp.nan)

    batch = Batch.of(spans, tokens, table, page_size, table.size)
    extras = {name: jnp.asarray(x, jnp.float32) for name, x in per_head.items() if name in layer.input_names}
    result = (attend or mixer.path.attend)(_packed(q, tokens, dtype), cache, batch, extras, layer, target)

    k, v = ([x.astype(cache_dtype).astype(float) for x in whole] for whole in (k, v))
    expected = np.concatenate([_dense(q[i], k[i], v[i], per_head, layer) for i in range(len(spans))])
    return float(np.abs(np.asarray(result, float)[: len(expected)] - expected).max())


def _packed(chunks: list[np.ndarray], tokens: int, dtype: np.dtype) -> Array:
    """Lays chunks `[n, heads, size]` end to end, and pads them to `tokens` with NaN."""
    real = np.concatenate(chunks)
    return jnp.asarray(np.pad(real, ((0, tokens - len(real)), (0, 0), (0, 0)), constant_values=np.nan), dtype)


def _freed_pages(layer: Attention, spans: Spans, table: np.ndarray, page_size: int) -> np.ndarray:
    """Lists the pages that lie wholly before what each chunk's first token sees."""
    first_keys = (_visible(start, stop, layer)[0].argmax() for start, stop in spans)
    return np.concatenate([pages[: first_key // page_size] for pages, first_key in zip(table, first_keys)])


def _visible(start: int, stop: int, layer: Attention) -> np.ndarray:
    """Returns `[stop - start, stop]`: for each token from `start` on, the keys that it sees."""
    key_positions = np.arange(stop)
    query_positions = key_positions[start:, None]
    visible = key_positions <= query_positions
    if layer.window:
        visible &= query_positions - key_positions < layer.window
    if layer.chunk:
        visible &= query_positions // layer.chunk == key_positions // layer.chunk
    return visible


def _dense(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, per_head: dict[str, np.ndarray], layer: Attention
) -> np.ndarray:
    """Computes attention for the last tokens of one sequence."""
    k, v = (x.repeat(layer.queries_per_kv, 1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k, optimize=True) * layer.scale
    if layer.softcap:
        scores = np.tanh(scores / layer.softcap) * layer.softcap
    if layer.alibi:
        positions = np.arange(len(k))
        scores -= per_head["slopes"][:, None, None] * np.abs(positions[-len(q) :, None] - positions)
    weights = np.exp(scores) * _visible(len(k) - len(q), len(k), layer)
    total = weights.sum(-1, keepdims=True)
    if layer.sinks:
        total += np.exp(per_head["sinks"])[:, None, None]
    return np.einsum("hqk,khd->qhd", weights / total, v, optimize=True)


def experts_error(layer: GroupedProduct, platform: Platform, tokens: int) -> float:
    """Returns the largest error of a grouped product.

    The first expert is idle and holds NaN, and some ids are another device's.
    """
    random = np.random.default_rng(0)
    dtype = jax_dtype(layer.dtype)
    count = layer.experts
    routes = (tokens, layer.experts_per_token)
    x = random.normal(size=(*routes, layer.inputs)).astype(dtype)
    weight = (random.normal(size=(count, layer.inputs, layer.outputs)) / layer.inputs**0.5).astype(dtype)
    weight[0] = np.nan
    ids = random.choice([1, 1, *range(1, count + 1)], routes).astype(np.int32)
    gates = random.random(routes)

    rows = experts_path(layer.tuned, platform).grouped_product(routing.dispatch(x, ids), weight, ids, dtype)
    result = routing.combine(rows, jnp.asarray(gates, jnp.float32), ids, experts=count)

    products = np.einsum("tki,tkio->tko", x.astype(float), weight.astype(float)[np.minimum(ids, count - 1)])
    expected = (products * (gates * (ids < count))[..., None]).sum(1)
    return float(np.abs(np.asarray(result, float) - expected).max())
