"""The recurrent mixers, on packed steps with NaN wherever nothing may be read, against their definitions in float64."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.recurrent import History, Recurrence, SelectiveScan
from optimum_tpu.kernels.dispatch import mixer_of
from optimum_tpu.kernels.protocol import Target

HEADS, KEY_HEADS, KEY, VALUE, CHANNELS = 4, 2, 16, 48, 5
SEQUENCES, SLOTS = 12, 24
RATE = -np.linspace(0.01, 4, KEY * CHANNELS).reshape(KEY, CHANNELS)


def history(random, length):
    x = random.normal(size=(length, CHANNELS))
    padded = np.concatenate([np.zeros((4, CHANNELS)), x])
    return History(CHANNELS, 3, 2, torch.float32), {"x": x}, np.stack([padded[i : i + 5 : 2] for i in range(length)])


def recurrence(delta_rule, decay_size, decay_scale=0.2, one_key=False):
    def case(random, length):
        q, k = random.normal(size=(2, length, KEY_HEADS, KEY))
        k = k[:1].repeat(length, 0) if one_key else k
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        v = random.normal(size=(length, HEADS, VALUE))
        q, k, v = (x.astype(jax.numpy.bfloat16).astype(float) for x in (q, k, v))  # as a 16-bit kernel takes them
        log_decay = -decay_scale * random.random((length, HEADS, decay_size)) ** 8
        beta = random.uniform(0.9 if one_key else 0, 2, (length, HEADS, 1))
        state, results = np.zeros((HEADS, KEY, VALUE)), []
        for t in range(length):
            query, key = (x[t].repeat(HEADS // KEY_HEADS, 0) for x in (q, k))
            state *= np.exp(log_decay[t])[..., None]
            written = beta[t] * (v[t] - np.einsum("hk,hkv->hv", key, state)) if delta_rule else v[t]
            state += np.einsum("hk,hv->hkv", key, written)
            results.append(np.einsum("hk,hkv->hv", query, state))
        inputs = {"q": q, "k": k, "v": v, "log_decay": log_decay} | ({"beta": beta} if delta_rule else {})
        return (
            Recurrence(HEADS, KEY_HEADS, KEY, VALUE, decay_size, delta_rule, torch.float32),
            inputs,
            np.stack(results),
        )

    return case


def selective_scan(random, length):
    q, k = random.normal(size=(2, length, KEY))
    v, step = random.normal(size=(length, CHANNELS)), random.random((length, CHANNELS))
    state, results = np.zeros((KEY, CHANNELS)), []
    for t in range(length):
        state = np.exp(step[t] * RATE) * state + np.outer(k[t], step[t] * v[t])
        results.append(q[t] @ state)
    return SelectiveScan(CHANNELS, KEY), {"q": q, "k": k, "v": v, "step": step}, np.stack(results)


CASES = {
    "history": history,
    "Mamba 1": selective_scan,
    "Mamba 2": recurrence(False, 1),
    "gated delta rule": recurrence(True, 1),
    "KDA": recurrence(True, KEY),
    "KDA that forgets at once": recurrence(True, KEY, decay_scale=1e4),
    "one token over and over": recurrence(True, 1, decay_scale=0, one_key=True),
}


def random_step(random, done, lengths, tokens):
    """Returns the sequences of a step, with their chunks. Most steps have their decodes first, as the scheduler's."""
    spans = {}
    for sequence in random.permutation(np.flatnonzero(done < lengths)):
        size = min(random.choice([1, 1, 1, 2, 70, tokens]), lengths[sequence] - done[sequence], tokens)
        if size:
            spans[sequence] = (done[sequence], done[sequence] + size)
            tokens -= size
    return dict(sorted(spans.items(), key=lambda item: np.ptp(item[1]))) if random.random() < 0.7 else spans


@pytest.mark.parametrize(
    ("platform", "tokens"), [("cpu", 1), ("cpu", 100), pytest.param("tpu", 300, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("case", CASES)
def test_any_packing_gives_each_sequence_its_own_results_and_leaves_other_slots_alone(case, platform, tokens):
    run_random_steps(case, tokens, lambda layer: mixer_of(layer, Target(platform, "")))


@pytest.mark.parametrize(
    ("case", "tokens", "dtype"),
    [
        ("gated delta rule", 1, torch.bfloat16),
        ("gated delta rule", 100, torch.bfloat16),
        ("one token over and over", 100, torch.bfloat16),
        ("Mamba 2", 100, torch.bfloat16),
        ("KDA that forgets at once", 100, torch.float32),
    ],
    ids=str,
)
def test_so_do_the_gpus_kernels(case, tokens, dtype):
    pytest.importorskip("jax.experimental.pallas.triton", reason="this JAX is too new for a GPU")
    from optimum_tpu.kernels.recurrent.gpu import GpuRecurrence

    mixer = GpuRecurrence(interpret=jax.default_backend() != "gpu")
    run_random_steps(case, tokens, lambda layer: mixer, dtype)


def run_random_steps(case, tokens, mixer_for, dtype=None):
    random = np.random.default_rng(0)
    lengths = random.integers(1, max(8, 2 * tokens), SEQUENCES)
    layers, inputs, expected = zip(*(CASES[case](random, length) for length in lengths))
    layer = replace(layers[0], dtype=dtype) if dtype else layers[0]
    tolerance = 2e-2 if dtype == torch.bfloat16 and tokens > SEQUENCES else 1e-4
    mixer = mixer_for(layer)
    (array,) = mixer.state(layer).arrays
    pool = np.full((SLOTS + 1, *array.shape), np.nan, np.float32)
    pool[SLOTS] = 0
    done, slots = np.zeros(SEQUENCES, int), np.full(SEQUENCES, SLOTS)

    while spans := random_step(random, done, lengths, tokens):
        running = list(spans)
        batch = Batch.of(list(spans.values()), tokens, np.zeros((SEQUENCES, 1), int), 2 * lengths.max(), 1)
        batch.read_slots[: len(running)] = slots[running]
        for sequence in running:  # each has two slots, and now and then leaves one behind as a snapshot
            if slots[sequence] == SLOTS or random.random() < 0.3:
                slots[sequence] = sequence + SEQUENCES * (slots[sequence] == sequence)
        batch.write_slots[:] = SLOTS + 1
        batch.write_slots[: len(running)] = slots[running]
        for row, sequence in enumerate(running[: batch.decodes[0]]):
            if done[sequence] + 1 == lengths[sequence]:  # as when it ends in the middle of a launch
                batch.write_slots[row] = SLOTS + 1
        written = batch.write_slots[batch.write_slots <= SLOTS]

        packed = {"rate": RATE} if case == "Mamba 1" else {}
        for name in inputs[0]:
            real = np.concatenate([inputs[i][name][start:stop] for i, (start, stop) in spans.items()])
            packed[name] = np.concatenate([real, np.full((tokens - len(real), *real.shape[1:]), np.nan)])
        result, (after,) = mixer.apply(layer, packed, (pool,), batch)

        wanted = np.concatenate([expected[i][start:stop] for i, (start, stop) in spans.items()])
        np.testing.assert_allclose(result[: len(wanted)], wanted, atol=tolerance * np.abs(wanted).max(), rtol=0)
        np.testing.assert_array_equal(np.delete(after, written, 0), np.delete(pool, written, 0))
        pool = after
        done[running] = [stop for _, stop in spans.values()]
    assert (done == lengths).all()
