"""Compares the kernels with plain NumPy on a small, awkward step. `doctor` runs this on the device at hand."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from optimum_tpu.graph.layers import GroupedProduct
from optimum_tpu.graph.state import Attention, Batch, Spans
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.experts import routing as experts
from optimum_tpu.runtimes.protocol import Platform, Target


def _dense(q: np.ndarray, k: np.ndarray, v: np.ndarray, sinks: np.ndarray, layer: Attention) -> np.ndarray:
    """For the last tokens of one sequence."""
    k, v = (x.repeat(layer.heads // layer.kv_heads, 1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * layer.scale
    scores = np.tanh(scores / layer.softcap) * layer.softcap if layer.softcap else scores
    own, other, far = np.arange(len(k) - len(q), len(k))[:, None], np.arange(len(k)), len(k)
    visible = (other <= own) & (own - other < (layer.window or far))
    weights = np.exp(scores) * (visible & (own // (layer.chunk or far) == other // (layer.chunk or far)))
    total = weights.sum(-1, keepdims=True) + layer.sinks * np.exp(sinks)[:, None, None]
    return np.einsum("hqk,khd->qhd", weights / total, v)


def attention_error(
    layer: Attention, target: Target, spans: Spans, tokens: int, page_size: int, attend: Callable | None = None
) -> float:
    """The largest error of a step, over shuffled pages in a cache that holds NaN wherever nothing was written."""
    random, dtype, path = np.random.default_rng(0), jax_dtype(layer.dtype), dispatch.path_of(layer, target.platform)
    longest = max(stop for _, stop in spans)
    table = random.permutation((len(spans) + 1) * (longest // page_size + 1)).reshape(len(spans) + 1, -1)
    shapes = ((layer.heads, layer.key_size), (layer.kv_heads, layer.key_size), (layer.kv_heads, layer.value_size))
    q, k, v = (random.normal(size=(len(spans), longest, *shape)).astype(dtype).astype(float) for shape in shapes)
    sinks = random.normal(size=layer.heads)

    def flat(x: np.ndarray, spans: Spans, tokens: int) -> jnp.ndarray:
        real = np.concatenate([x[i, start:stop] for i, (start, stop) in enumerate(spans)])
        return jnp.asarray(np.pad(real, ((0, tokens - len(real)), (0, 0), (0, 0)), constant_values=np.nan), dtype)

    cache = jnp.full((table.size, page_size, *path.row_shape(layer)), jnp.nan, dtype)
    earlier = [(0, max(1, start)) for start, _ in spans]
    for step, size in ((earlier, sum(stop for _, stop in earlier)), (spans, tokens)):
        batch = Batch.of(step, size, table, page_size, table.size)
        cache = dispatch.write_cache(target.platform, layer, cache, flat(k, step, size), flat(v, step, size), batch)
    given = jnp.asarray(sinks, jnp.float32) if layer.sinks else None
    ours = np.asarray((attend or path.attend)(flat(q, spans, tokens), cache, batch, given, layer, target), float)
    dense = [_dense(q[i, start:stop], k[i, :stop], v[i, :stop], sinks, layer) for i, (start, stop) in enumerate(spans)]
    return float(np.abs(ours[: int(batch.starts[-1])] - np.concatenate(dense)).max())


def experts_error(layer: GroupedProduct, platform: Platform, tokens: int) -> float:
    """The same for a grouped product. The first expert is idle and holds NaN, and some ids are another device's."""
    random, dtype, count = np.random.default_rng(0), jax_dtype(layer.dtype), layer.experts
    routes = (tokens, layer.experts_per_token)
    x = random.normal(size=(*routes, layer.inputs)).astype(dtype)
    weight = (random.normal(size=(count, layer.inputs, layer.outputs)) / layer.inputs**0.5).astype(dtype)
    weight[0] = np.nan
    ids = random.choice([1, 1, *range(1, count + 1)], routes).astype(np.int32)
    gates = random.random(routes)
    rows = experts.dispatch(x, ids, experts=count)
    rows = dispatch.path_of(layer, platform).grouped_product(rows, weight, ids, dtype)
    ours = np.asarray(experts.combine(rows, jnp.asarray(gates, jnp.float32), ids, experts=count), float)
    products = np.einsum("tki,tkio->tko", x.astype(float), weight.astype(float)[np.minimum(ids, count - 1)])
    return float(np.abs(ours - (products * (gates * (ids < count))[..., None]).sum(1)).max())
