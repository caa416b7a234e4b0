"""Batching, paging, preemption and failures never change a result."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from unittest import mock

import numpy as np
import pytest
import torch

from optimum_tpu.engine.limits import MAX_REPEATS
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph
from optimum_tpu.kernels.attention import writes
from optimum_tpu.kernels.attention.mixer import PagedAttention
from optimum_tpu.loading import memory
from tests.engine.running import engine_of, scored_tokens_of, solo_tokens, tokens_of, updates_of
from tests.models import padded, prompts, reference

PENALISED = {"temperature": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}


@pytest.fixture(scope="module")
def cramped(accelerate, llama):
    """Its whole cache is one sequence's worth, in pages of 16 on any platform, and prompts run in chunks of 4."""
    small_pages = {platform: replace(defaults, page_size=16) for platform, defaults in memory._DEFAULTS.items()}
    with mock.patch.dict(memory._DEFAULTS, small_pages):
        return accelerate(llama, cache_tokens=64, max_total_tokens=64, max_step_tokens=4)


def greedy_reference(llama, prompt, new):
    return llama.generate(**padded([prompt]), max_new_tokens=new, eos_token_id=None)[0, len(prompt) :].tolist()


def test_preemption_changes_no_token_and_no_logprob(model, cramped, rounding):
    requests = [
        Request(prompt, 30, Sampling(seed=i, **PENALISED) if i % 2 else Sampling(), logprobs=1)
        for i, prompt in enumerate(prompts(14, 15, 9, 30, 3))
    ]
    before = engine_of(cramped).stats().preemptions
    disturbed, calm = scored_tokens_of(cramped, requests), [scored_tokens_of(model, [x])[0] for x in requests]
    assert engine_of(cramped).stats().preemptions >= before + 3
    for ours, theirs in zip(disturbed, calm):
        assert len(ours) == 30 and [x.id for x in ours] == [x.id for x in theirs]
        assert [x.logprob for x in ours] == pytest.approx([x.logprob for x in theirs], abs=10 * rounding)


def test_the_limit_itself_is_served_and_one_more_is_refused_at_once(cramped, llama):
    (prompt,) = prompts(61)  # its last chunk is padded, at the very end of the cache
    with pytest.raises(InvalidInputError, match="limit of 64"):
        engine_of(cramped).submit([Request(prompt, 1), Request(prompt, 4)], print)
    assert tokens_of(cramped, [Request(prompt, 3)]) == [greedy_reference(llama, prompt, 3)]


@pytest.mark.parametrize("max_batch_size", [1, 3])
def test_a_tpus_writes_by_page_serve_the_schedulers_own_steps(accelerate, llama, monkeypatch, max_batch_size, rounding):
    """The second prompt starts on the cache's last page, which is where XLA would clamp a stray write to."""
    traced = []

    def by_page(mixer, layer, pages, k, v, batch):
        traced.append(len(k))
        return writes.write_by_page(pages, mixer.path.rows(k, v, layer), batch)

    monkeypatch.setattr(PagedAttention, "write", by_page)
    limits = {"cache_tokens": 96, "max_total_tokens": 96, "max_step_tokens": 32, "max_batch_size": max_batch_size}
    model, rows = accelerate(llama, **limits), prompts(90, 85, 3, 41, 1, 18, 33)
    traced.clear()  # on an accelerator, the check at load has written too
    for row, scored in zip(rows, scored_tokens_of(model, [Request(row, 6, logprobs=1) for row in rows])):
        tokens = [token.id for token in scored]
        expected = llama(torch.tensor([row + tokens])).logits[0, len(row) - 1 : -1].log_softmax(1)[range(6), tokens]
        assert [token.logprob for token in scored] == pytest.approx(expected.tolist(), abs=10 * rounding)
    assert max(traced) == 32


@pytest.mark.parametrize("token", [-1, 203])
def test_a_token_outside_the_vocabulary_is_refused(model, token):
    with pytest.raises(InvalidInputError, match=f"token id {token}"):
        tokens_of(model, [Request([5, token], 1)])


def test_nan_in_free_pages_and_padding_rows_reaches_no_live_row(accelerate, llama):
    poisoned = type(llama)(llama.config)
    poisoned.load_state_dict(llama.state_dict())
    poisoned.model.embed_tokens.weight.data[0] = torch.nan  # padding rows hold token 0
    model, rows = accelerate(poisoned), prompts(3, 18, 5)
    programs = engine_of(model).executor.programs
    tokens_of(model, [Request([7], 1)])
    caches = [x for x in programs.stages.build("layers", 1).graph.donated if x.dtype.is_floating_point]
    filled = programs.runtime.compile(Graph((), tuple(b.full(x.type, torch.nan, per_device=True) for x in caches)))
    programs.arrays.update(zip((x.name for x in caches), filled()))
    expected = [greedy_reference(llama, row, 6) for row in rows]
    assert not any(0 in tokens for tokens in expected)
    assert tokens_of(model, [Request(row, 6) for row in rows]) == expected
    with pytest.raises(DeviceError, match="not finite"):
        tokens_of(model, [Request([0], 1)])


@pytest.mark.parametrize("length", [15, 16, 17, 33])
def test_a_prompt_scored_twice_has_complete_logprobs_despite_the_prefix_cache(model, llama, length, rounding):
    (prompt,) = prompts(length, seed=length)
    expected = llama(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    for _ in range(2):
        ((update,),) = updates_of(model, [Request(prompt, 0, logprobs=3, prompt_logprobs=True)])
        first, *scored = update.prompt
        assert [token.id for token in update.prompt] == prompt and first.logprob is None
        for token, row in zip(scored, expected, strict=True):
            assert token.logprob == pytest.approx(float(row[token.id]), abs=10 * rounding)
            assert dict(token.top) == pytest.approx(
                dict(zip(*(x.tolist() for x in row.topk(3)[::-1]))), abs=10 * rounding
            )


def test_a_long_prompt_is_scored_in_chunks_no_larger_than_a_batch(accelerate, rounding):
    module = reference("llama", layers=1, vocab_size=150_000)
    model, (prompt,) = accelerate(module, max_total_tokens=48), prompts(48)
    ((update,),) = updates_of(model, [Request(prompt, 0, prompt_logprobs=True)])
    expected = module(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)[range(47), prompt[1:]]
    assert [token.logprob for token in update.prompt[1:]] == pytest.approx(expected.tolist(), abs=10 * rounding)
    assert max(size for name, size in engine_of(model).executor.programs._compiled if name != "layers") == 4


def test_a_launch_uploads_only_what_has_changed_and_its_repeats_nothing(model, monkeypatch):
    runtime, names = engine_of(model).executor.programs.runtime, []
    upload = runtime.upload
    monkeypatch.setattr(runtime, "upload", lambda node, x: names.append(node.name) or upload(node, x))
    tokens_of(model, [Request([5, 6, 7], 1 + 3 * MAX_REPEATS, Sampling(top_p=0.9, **PENALISED))])
    assert {name: names.count(name) for name in names if names.count(name) > 2} == {"batch": 4, "turns": 4}


def test_a_shared_prefix_is_computed_once(cramped, llama):
    (prefix,), before = prompts(40, seed=9), engine_of(cramped).stats().prefix_hit_tokens
    rows = [[*prefix, last] for last in (5, 6)]
    assert solo_tokens(cramped, [Request(row, 4) for row in rows]) == [greedy_reference(llama, row, 4) for row in rows]
    assert engine_of(cramped).stats().prefix_hit_tokens == before + 32


def test_cancelling_at_any_moment_disturbs_nobody_and_returns_every_page(cramped, llama):
    engine, (kept, doomed) = engine_of(cramped), prompts(5, 11)
    expected, finishes = greedy_reference(llama, kept, 8), set()
    for attempt in range(100):
        updates, steps, handles = SimpleQueue(), iter(range(1000)), []
        engine.on_step = lambda _: next(steps) == attempt % 10 and engine.cancel(handles[1:])  # noqa: B023
        handles += engine.submit([Request(kept, 8), *[Request([3 + attempt, *doomed], 3)] * 4], updates.put)
        seen = []
        while sum(update.finish is not None for update in seen) < 5:
            seen.append(updates.get(timeout=120))
        assert [token for update in seen if update.index == 0 for token in update.tokens] == expected
        assert engine.stats().used_pages == 0
        finishes |= {update.finish for update in seen if update.index}
    engine.on_step = None
    assert finishes == {None, "length", "cancelled"}


class OnlyEven:
    def allowed(self):
        return np.full(7, 0x55555555, np.int32)

    def advance(self, token):
        assert token % 2 == 0


def test_rows_that_end_inside_a_launch_leave_no_mark_on_those_that_take_their_pages(cramped, llama, monkeypatch):
    """Each ends by EOS or by length at another of a launch's repeats, and one needs a launch for every step."""
    rows, reports = prompts(*[3, 5] * 6, seed=5), []
    expected = [greedy_reference(llama, row, 11) for row in rows]
    requests = [
        Request(row, 11, eos_token_ids={tokens[i]}) if i % 2 else Request(row, i + 1)
        for i, (row, tokens) in enumerate(zip(rows[:11], expected))
    ]
    expected = [tokens[: tokens.index(tokens[i]) + 1 if i % 2 else i + 1] for i, tokens in enumerate(expected[:11])]
    constrained = Request(rows[11], 3, constraint=OnlyEven())
    expected.insert(5, tokens_of(cramped, [constrained])[0])
    requests.insert(5, constrained)
    monkeypatch.setattr(engine_of(cramped), "on_step", reports.append)
    assert tokens_of(cramped, requests) == expected
    assert sum(report.repeats > 1 and report.sequences > 1 for report in reports) >= 2


def test_threads_share_one_batch(model, llama):
    rows, sizes, together = prompts(4, 5, 6), [], threading.Barrier(3)

    def generate(row):
        together.wait()
        return model.generate(**padded([row]), max_new_tokens=200, eos_token_id=None)[0, len(row) :][:10].tolist()

    engine_of(model).on_step = lambda report: sizes.append(report.sequences)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, rows)) == [greedy_reference(llama, row, 10) for row in rows]
    engine_of(model).on_step = None
    assert max(sizes) > 1


@pytest.mark.parametrize(
    ("failure", "told"),
    [("the device failed", "^the device failed$"), ("RESOURCE_EXHAUSTED: 4GiB\nmore", "lower cache_tokens.*4GiB.$")],
)
def test_a_step_that_fails_with_its_cache_fails_only_its_own_requests(model, llama, monkeypatch, failure, told):
    programs, (prompt,) = engine_of(model).executor.programs, prompts(20, seed=3)
    expected = greedy_reference(llama, prompt, 5)
    assert tokens_of(model, [Request(prompt, 5)]) == [expected]

    def fail(*_, **__):
        del programs.arrays["cache0"]
        raise RuntimeError(failure)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=told):
        patch.setattr(programs, "run", fail)
        tokens_of(model, [Request(prompt, 5)])
    assert tokens_of(model, [Request(prompt, 5)]) == [expected]


def test_nothing_compiles_once_its_bucket_has(model, runtime):
    def traffic(seed, **sampling):
        for lengths in ([1], [2], [3], [7, 9 + seed], [30 - seed, 2, 5]):
            tokens_of(
                model, [Request(x, 3 + seed, Sampling(seed=seed, **sampling)) for x in prompts(*lengths, seed=seed)]
            )

    traffic(0, temperature=1.0)
    compilations, backend = engine_of(model).stats().compilations, []
    if runtime == "jax":  # the engine's own count would miss a stray jit
        from jax import monitoring

        monitoring.register_event_duration_secs_listener(lambda event, *_, **__: backend.append(event))
    traffic(1)
    traffic(2, temperature=0.3, top_k=5, top_p=0.5, min_p=0.1, typical_p=0.9, repetition_penalty=2.0, logit_bias={3: 1})
    assert engine_of(model).stats().compilations == compilations
    assert not [event for event in backend if "compil" in event]


@pytest.mark.parametrize("limits", [{"max_batch_size": 3}, {"max_batch_size": 1, "max_total_tokens": 10}], ids=str)
def test_warming_up_runs_every_program_and_changes_no_later_token(accelerate, llama, monkeypatch, limits):
    model, ran = accelerate(llama, max_step_tokens=4, **limits), set()
    programs = engine_of(model).executor.programs
    run = programs.run
    monkeypatch.setattr(
        programs, "run", lambda name, size=0, **given: ran.add((name, size)) or run(name, size, **given)
    )
    engine_of(model).warm_up()
    assert ran == set(programs.everything()) and engine_of(model).stats().used_pages == 0
    assert tokens_of(model, [Request([5, 6], 4)]) == [greedy_reference(llama, [5, 6], 4)]


@pytest.mark.parametrize("how", ["close", "drop"])
def test_closing_or_dropping_the_model_frees_the_devices(accelerate, llama, how):
    model = accelerate(llama)
    model.generate(**padded(prompts(3)), max_new_tokens=2)
    engine, thread = engine_of(model), engine_of(model)._thread
    arrays = [weakref.ref(array) for array in engine.executor.programs.arrays.values()]
    if how == "close":
        model.close()
        with pytest.raises(DeviceError, match="closed"):
            model.generate(**padded(prompts(3)), max_new_tokens=2)
    else:
        del model, engine
        if thread:
            thread.join()
    gc.collect()
    assert arrays and not any(array() is not None for array in arrays)
