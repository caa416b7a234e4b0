"""The indexer and the attention that it selects for, against NumPy, with NaN wherever they must not read."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.sparse import Indexer
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.kernels.sparse import top_k

PAGE = 16
CPU = Target("cpu", "cpu")


def best(scores, count):
    """The places of the best scores, in order. Of equal ones, the first are taken."""
    return sorted(np.argsort(-scores, kind="stable")[:count].tolist())


def filled(places, width):
    return places + [-1] * (width - len(places))


def test_the_best_places_are_those_of_a_stable_sort():
    random, count, width = np.random.default_rng(0), 200, 5 * top_k.BLOCK
    rows = [
        random.normal(size=width),
        random.integers(-2, 3, width),
        random.choice([0.0, -0.0, -1.0], width),
        -np.exp(random.uniform(-80, 80, width)),
        1 + random.permutation(width) * 2.0**-23,  # they differ in their last bits alone
        np.where(random.random(width) < 0.1, random.normal(size=width), -np.inf),
        np.where(np.arange(width) == width - 1, np.inf, 0),
        np.full(width, -np.inf),
    ]
    scores = np.array(rows, np.float32)
    expected = [filled([i for i in best(row, count) if row[i] > -np.inf], count) for row in scores]
    assert jax.jit(top_k.best_places, static_argnums=1)(scores, count).tolist() == expected


def run(layer, spans, tokens, inputs, longest):
    """Computes a step whose cache holds each sequence's earlier tokens. `inputs` has whole sequences, by name.

    Pages lie in any order. Padding, and every row that was never written, holds NaN.
    """
    mixer = dispatch.mixer_of(layer, CPU)
    own_pages = [ceil_div(stop, PAGE) for _, stop in spans]
    pages = sum(own_pages) + 1
    free = iter(np.random.default_rng(0).permutation(pages - 1) + 1)
    table = np.zeros((len(spans) + 1, ceil_div(longest, PAGE)), np.int32)
    for row, count in zip(table, own_pages):
        row[:count] = [next(free) for _ in range(count)]

    def step(spans, tokens, state):
        arrays = {}
        for name, sequences in inputs.items():
            if name == "sinks":
                arrays[name] = sequences
                continue
            real = np.concatenate([x[start:stop] for x, (start, stop) in zip(sequences, spans)])
            padding = np.full((tokens - len(real), *real.shape[1:]), 7 if name == "indices" else np.nan, real.dtype)
            arrays[name] = np.concatenate([real, padding])
        batch = Batch.of(spans, tokens, table, PAGE, pages)
        return mixer.apply(layer, jax.tree.map(jnp.asarray, arrays), state, jax.tree.map(jnp.asarray, batch))

    (array,) = mixer.state(layer).arrays
    nan = np.nan if array.dtype.is_floating_point else 255  # a CPU keeps 8 bits as integers
    empty = jnp.full((pages, PAGE, *array.shape), nan, jax_dtype(array.dtype))
    earlier = [(0, start) for start, _ in spans]
    state = jax.jit(lambda state: step(earlier, sum(stop for _, stop in earlier), state)[1])((empty,))
    result, _ = jax.jit(lambda state: step(spans, tokens, state))(state)
    return np.asarray(result)[: sum(stop - start for start, stop in spans)]


def drawn(draw, spans, *shape):
    return [draw((stop, *shape)).astype(np.float32) for _, stop in spans]


def chosen_by_numpy(layer, q, k, weights):
    """For the last of the tokens whose keys are `k`."""
    size = layer.group_size
    scores = weights @ np.maximum(q @ k[size - 1 :: size].T, 0)
    places = [group * size + i for group in best(scores, layer.budget) for i in range(size)]
    return filled(places + list(range(len(scores) * size, len(k))), layer.selected)


DECODES = [(stop - 1, stop) for stop in (1, 2, 3, 16, 17, 45, 46, 47, 48, 150)]
PROMPTS = [(0, 70), (95, 96), (61, 99), (0, 2)]
SHORT = (DECODES + PROMPTS, 128, 160)
FAR = [(8_800, 8_801), (5, 6), (35_990, 36_000), (2_040, 2_050), (10_000, 10_002), (39_999, 40_000)]


@pytest.mark.parametrize(
    ("group_size", "spans", "tokens", "longest"),
    [
        pytest.param(3, *SHORT, id="groups"),
        pytest.param(1, [(159, 160)], 1, 160, id="one token, in the last place", marks=pytest.mark.long),
        pytest.param(1, *SHORT, id="tokens", marks=pytest.mark.long),
        pytest.param(1, FAR, 32, 40_000, id="several blocks and widths", marks=pytest.mark.long),
        pytest.param(4, FAR, 32, 40_000, id="several blocks of groups", marks=pytest.mark.long),
    ],
)
def test_the_indexer_chooses_as_numpy_does(group_size, spans, tokens, longest):
    """Small whole numbers make the scores exact, and many of them equal."""
    layer = Indexer(heads=3, key_size=8, budget=12, group_size=group_size, dtype=torch.float32)
    random = np.random.default_rng(1)
    shapes = {"q": (3, 8), "k": (8,), "weights": (3,)}
    inputs = {name: drawn(lambda size: random.integers(-2, 3, size), spans, *shape) for name, shape in shapes.items()}
    expected = [
        chosen_by_numpy(layer, q[t], k[: t + 1], weights[t])
        for span, q, k, weights in zip(spans, *inputs.values())
        for t in range(*span)
    ]
    assert run(layer, spans, tokens, inputs, longest).tolist() == expected


def attended_by_numpy(layer, q, k, v, indices, sinks):
    k, v = (x[indices[indices >= 0]].repeat(layer.heads // layer.kv_heads, 1) for x in (k, v))
    if layer.cache_dtype:
        k, v = (x.astype(jax_dtype(layer.cache_dtype)).astype(np.float32) for x in (k, v))
    scores = np.einsum("hd,khd->hk", q, k) * layer.scale
    weights = np.exp(np.tanh(scores / layer.softcap) * layer.softcap if layer.softcap else scores)
    return np.einsum("hk,khd->hd", weights, v) / (weights.sum(1) + np.exp(sinks) * layer.sinks)[:, None]


PLAIN = Attention(heads=4, kv_heads=2, key_size=16, value_size=8, dtype=torch.float32, scale=0.3, selected=600)


@pytest.mark.parametrize(
    "layer",
    [
        replace(PLAIN, sinks=True, softcap=2.0),
        replace(PLAIN, kv_heads=1, values_in_keys=True, cache_dtype=torch.float8_e4m3fn),
    ],
    ids=["sinks and a cap", "a latent in 8 bits"],
)
def test_attention_sees_the_selected_tokens_alone(layer):
    random, spans = np.random.default_rng(2), [(0, 1), (899, 900), (0, 37), (690, 720), (250, 262)]
    shapes = {"q": (4, 16), "k": (layer.kv_heads, 16), "v": (layer.kv_heads, 8)}
    inputs = {name: drawn(random.standard_normal, spans, *shape) for name, shape in shapes.items()}
    if layer.values_in_keys:
        inputs["v"] = [k[..., :8] for k in inputs["k"]]
    inputs["indices"] = [
        np.array([filled(random.permutation(t + 1)[: min(600, t // 8 * 7 + 1)].tolist(), 600) for t in range(stop)])
        for _, stop in spans
    ]
    sinks = random.standard_normal(4).astype(np.float32)
    expected = [
        attended_by_numpy(layer, q[t], k, v, indices[t], sinks)
        for span, q, k, v, indices in zip(spans, *inputs.values())
        for t in range(*span)
    ]
    inputs |= {"sinks": sinks} if layer.sinks else {}
    np.testing.assert_allclose(run(layer, spans, 90, inputs, 900), expected, atol=2e-5)


@pytest.mark.long
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (Indexer(64, 128, 2048, 1, torch.float32), {"q": (64, 128), "k": (128,), "weights": (64,)}),
        (
            Attention(128, 1, 576, 512, torch.float32, 1.0, selected=2048, values_in_keys=True),
            {"q": (128, 576), "k": (1, 576), "v": (1, 512), "indices": (2048,)},
        ),
    ],
    ids=["indexer", "attention"],
)
def test_temporaries_stay_small_for_2048_tokens_of_deepseek_in_a_context_of_128k(layer, shapes):
    """Scores for all the step's tokens would take 1 GiB once summed, and their gathered rows 9 GiB."""
    mixer, array = dispatch.mixer_of(layer, CPU), jax.ShapeDtypeStruct
    inputs = {name: array((2048, *x), "int32" if name == "indices" else "float32") for name, x in shapes.items()}
    batch = Batch(*(array(shape, "int32") for shape in Batch.shapes(2048, 256, 512)))
    state = (array((1024, 256, *mixer.state(layer).arrays[0].shape), "float32"),)
    step = jax.jit(mixer.apply, static_argnums=0, donate_argnums=2).lower(layer, inputs, state, batch).compile()
    temporaries = step.memory_analysis().temp_size_in_bytes
    print(f"{temporaries / 2**20:.0f} MiB")
    assert temporaries < 450 * 2**20
