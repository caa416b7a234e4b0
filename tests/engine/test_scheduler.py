"""The real scheduler, packing and step loop, over a toy device."""

import subprocess
import sys
from collections import Counter
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_tpu.engine.limits import Pace
from optimum_tpu.engine.request import NO_TOKEN, NoTokenError, Request
from optimum_tpu.graph.retention import AllTokens, Table, Window, pages_by_pool
from tests.engine import toy
from tests.engine.toy import EOS, PACES, PLAIN, next_token, solo, toy_engine, toy_limits, toy_speculation


@pytest.fixture(scope="module", autouse=True)
def retire_at_once():
    with mock.patch("optimum_tpu.engine.engine._LINGER_SECONDS", 0):
        yield


@st.composite
def arrivals(draw):
    """Prompts from two letters share many prefixes. Some requests ask for logits, as hand-written loops do.

    Some come with others of the same prompt, like the choices of one HTTP request, which take turns with the rest.
    """
    prompt = draw(st.lists(st.integers(0, 1), min_size=1, max_size=12))
    new, logits = draw(st.integers(0, 8)), draw(st.integers(0, len(prompt)))
    request = Request(prompt, new, eos_token_ids={EOS}, logits=0 if new else logits)
    step, cancel = draw(st.integers(0, 15)), draw(st.none() | st.integers(0, 8))
    return SimpleNamespace(request=request, step=step, cancel=cancel, choices=draw(st.sampled_from([1, 1, 2, 5])))


@st.composite
def mixed_tables(draw):
    """Windows and chunks, with or without layers that keep every token, in one pool or in a pool each."""
    retention = st.just(AllTokens()) | st.builds(Window, st.integers(1, 9), st.booleans())
    retentions = draw(st.lists(retention, min_size=1, max_size=3))
    share_a_pool = draw(st.booleans())
    return tuple(Table(retention, 0 if share_a_pool else pool) for pool, retention in enumerate(retentions))


@pytest.mark.parametrize("layers", [st.just(PLAIN), mixed_tables()], ids=["one retention", "several"])
@pytest.mark.parametrize("with_slots", [False, True], ids=["pages", "pages and slots"])
@pytest.mark.parametrize(
    ("repeats", "max_drafts"),
    [(3, 7), *(pytest.param(*x, marks=pytest.mark.long) for x in [(1, 0), (3, 0), (8, 0), (1, 7)])],
)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(arrivals(), min_size=1, max_size=12), st.integers(1, 4), st.integers(0, 9), st.integers(4, 9), st.data()
)
def test_nothing_is_lost_or_shared_wrongly_and_each_result_equals_its_solo_run(
    layers, with_slots, repeats, max_drafts, jobs, page_size, spare, step_tokens, data
):
    tables = data.draw(layers)
    pools = [least + spare for least in pages_by_pool(tables, 1, 20, page_size, step_tokens)]
    others = {"tables": tables, "state_slots": 8 * with_slots, "pace": PACES[repeats], "max_drafts": max_drafts}
    limits = toy_limits(20, step_tokens, page_size, *pools, **others)
    engine, clock, faults = toy_engine(limits), [0], []
    scheduler, waiting = engine._scheduler, sorted(jobs, key=lambda job: job.step)
    if max_drafts:
        engine.speculation = toy_speculation(data.draw(st.sets(st.integers(0, 20))).__contains__, tables, max_drafts)

    def submit(job):
        job.updates = [[] for _ in range(job.choices)]
        job.handles = engine.submit([job.request] * job.choices, lambda x: job.updates[x.index].append(x))

    def audit(pool, size, blocks):
        held = Counter(blocks)
        if [held[block] for block in range(size)] != pool.holders:
            faults.append("holders")
        if pool.free != size - len(held):
            faults.append("free")

    def on_step(_):
        clock[0] += 1
        cache, slots = scheduler.cache, scheduler.cache.slots
        for pool, size, contents in zip(cache.pools, limits.pool_pages, engine.executor.programs.pools):
            groups = [group for group in cache.page_groups if group.pool is pool]
            rows = [group.tables[x][group.first_held[x] :] for group in groups for x in scheduler.running]
            audit(pool, size, [page for row in rows for page in row])
            contents[[page for page in pool._free if page not in pool._key_of]] = np.nan
        if with_slots:
            held = [slots.slots[sequence] for sequence in scheduler.running]
            audit(slots.pool, limits.state_slots, [*held, *slots._tentative.values()])
        while waiting and waiting[0].step <= clock[0]:
            submit(waiting.pop(0))
        for job in jobs:
            if job.cancel is not None and job.step + job.cancel == clock[0] and hasattr(job, "handles"):
                engine.cancel(job.handles)

    engine.on_step = on_step
    while waiting:  # the engine went idle before the next arrival
        submit(waiting.pop(0))
        if thread := engine._thread:
            thread.join(60)

    assert not faults
    assert engine.stats().used_pages == 0
    assert not with_slots or scheduler.cache.slots.pool.free == limits.state_slots
    assert not scheduler.waiting and not scheduler.waiting._shares
    for request, updates in [(job.request, updates) for job in jobs for updates in job.updates]:
        *earlier, last = updates
        assert last.finish and not any(update.finish for update in earlier)
        tokens = [token for update in updates for token in update.tokens]
        if last.finish == "cancelled":
            assert tokens == solo(request, tables)[: len(tokens)]
            continue
        assert last.finish in ("eos", "length") and tokens == solo(request, tables)
        if request.logits:
            ends = range(len(request.prompt) - request.logits + 1, len(request.prompt) + 1)
            assert [x[0] for x in last.logits] == [next_token(request.prompt[:end], tables) for end in ends]


WINDOWED = (Table(AllTokens()), Table(Window(3)), Table(Window(6, slides=False)))
KINDS = {"pages": {}, "pages and slots": {"state_slots": 8}, "windows": {"tables": WINDOWED}}


@pytest.mark.parametrize("kind", KINDS)
def test_a_decode_loop_that_asks_for_logits_runs_each_token_once(kind):
    limits = toy_limits(20, 8, 4, 16, **KINDS[kind])
    engine, tokens, run = toy_engine(limits), [1, 2, 3], []
    engine.on_step = lambda report: run.append(report.tokens)
    for _ in range(10):
        (update,) = engine.stream([Request(tokens, 0, logits=1)])
        tokens = [*tokens, int(update.logits[0][0])]
    engine.close()
    assert run == [3] + [1] * 9


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), max_size=12))
def test_beams_that_fork_share_what_they_have_computed(kind, parents):
    limits = toy_limits(20, 8, 5, 192, **KINDS[kind])
    engine, beams, run = toy_engine(limits), [[1]] * 4, []
    list(engine.stream([Request(beams[0], 0, logits=1)]))
    engine.on_step = lambda report: run.append(report.tokens)
    for chosen in parents:
        beams = [[*beams[parent], token] for token, parent in enumerate(chosen)]
        for update in engine.stream([Request(beam, 0, logits=1) for beam in beams]):
            assert update.logits[0][0] == next_token(beams[update.index], limits.tables)
    engine.close()
    pages_filled = len(beams[0]) // 5  # whoever fills a page renames it, and its siblings compute it again
    assert sum(run) <= 4 * len(parents) + 3 * 4 * pages_filled


def steps_of(requests, **limits):
    engine, reports = toy_engine(toy_limits(64, 16, 4, 32, **limits)), []
    engine.on_step = reports.append
    assert engine.complete(requests) == [solo(request) for request in requests]
    engine.close()
    return [report.repeats for report in reports]


def test_a_launch_repeats_a_decode_step_as_often_as_its_pace_allows():
    short, long = Request([0], 3), Request([0, 0], 11)
    assert steps_of([short, long]) == [1, 8, 2]
    assert steps_of([short, long], pace=PACES[3]) == [1, 3, 3, 3, 1]
    assert steps_of([short, long], pace=Pace(per_sequence=0.005)) == [1, 1, 1, 2, 2, 2, 2]


def test_a_row_with_no_token_to_draw_inside_a_launch_gets_its_earlier_tokens_and_then_the_error(monkeypatch):
    expected, draw = solo(Request([1], 4)), toy.token_after
    monkeypatch.setattr(toy, "token_after", lambda views: NO_TOKEN if len(views[0]) == 5 else draw(views))
    engine, tokens = toy_engine(toy_limits(64, 16, 4, 32)), []
    with pytest.raises(NoTokenError):
        for update in engine.stream([Request([1], 12)]):
            tokens += update.tokens
    assert tokens == expected


def test_a_request_that_waits_for_room_is_not_matched_again_at_every_step():
    engine = toy_engine(toy_limits(64, 16, 4, 16, pace=PACES[1]))
    requests = [Request([1] * 20, 40), Request([2] * 60, 1)]
    with mock.patch.object(engine._scheduler.cache, "match", wraps=engine._scheduler.cache.match) as match:
        assert engine.complete(requests) == [solo(request) for request in requests]
    assert match.call_count == 3


def run_with_a_newcomer(crowd, newcomers, pages):
    """Submits the newcomers after the crowd's tenth step. Returns the engine, and the prompts in each later step."""
    engine = toy_engine(toy_limits(64, 16, 4, pages, pace=PACES[1]))
    executor = engine.executor
    steps, forward, replies = [], executor.forward, [[] for _ in newcomers]

    def note(step):
        steps.append(Counter(chunk.sequence.request.prompt[0] for chunk in step.chunks))
        if len(steps) == 10:
            engine.submit(newcomers, lambda update: replies[update.index].extend(update.tokens))
        forward(step)

    executor.forward = note
    assert engine.complete(crowd) == [solo(request) for request in crowd]
    engine.close()
    assert replies == [solo(request) for request in newcomers]
    return engine, steps[10:]


@pytest.mark.parametrize(("sequences", "pages"), [(7, 64), (3, 16)], ids=["no place", "no pages"])
def test_a_newcomer_need_not_wait_for_a_request_that_fills_the_engine(sequences, pages):
    crowd = [Request([1, *[index] * 8], 40) for index in range(sequences)]
    _, steps = run_with_a_newcomer(crowd, [Request([2] * 12, 1)], pages)
    assert any(2 in step for step in steps[:3])  # it is tried, another is preempted, and it starts


def test_two_requests_of_many_sequences_share_the_batch_equally_and_then_leave_each_other_alone():
    engine, steps = run_with_a_newcomer([Request([1], 40)] * 16, [Request([2], 30)] * 2, pages=64)
    assert steps[4:30] == [{1: 2, 2: 2}] * 26 and engine.stats().preemptions == 2


@pytest.mark.parametrize("together", [True, False], ids=["as generate() submits", "as a batch job submits"])
def test_one_callers_requests_run_in_their_order_and_none_is_preempted(together):
    engine = toy_engine(toy_limits(64, 16, 4, 64))
    executor = engine.executor
    started, forward, updates = [], executor.forward, SimpleQueue()
    executor.forward = lambda step: (started.extend(x.request for x in step.admitted), forward(step))
    requests = [Request([1, 2], 5 + 7 * index % 11) for index in range(20)]
    for submitted in [requests] if together else [[request] for request in requests]:
        engine.submit(submitted, lambda update: update.finish and updates.put(update))
    assert all(updates.get(timeout=60).finish == "length" for _ in requests)
    engine.close()
    assert started == requests and engine.stats().preemptions == 0


def test_the_pages_of_a_reply_serve_the_next_turn():
    engine = toy_engine(toy_limits(64, 16, 4, 32))
    (reply,) = engine.complete([Request([1, 2], 19)])
    next_turn = Request([1, 2, *reply, 3], 2)
    assert engine.complete([next_turn]) == [solo(next_turn)] and engine.stats().prefix_hit_tokens == 20


def test_the_engine_imports_neither_torch_nor_jax():
    code = "import sys, optimum_tpu.engine.engine; sys.exit(bool({'torch', 'jax'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def run_with_slots(requests, pages):
    """Returns the engine, and the size of each sequence's chunk in each step."""
    limits = toy_limits(64, 16, 4, pages, state_slots=8, pace=PACES[1])
    engine = toy_engine(limits)
    executor = engine.executor
    steps, forward = [], executor.forward
    executor.forward = lambda step: (
        steps.append({x.sequence.index: x.stop - x.start for x in step.chunks}),
        forward(step),
    )
    for batch in requests:
        list(engine.stream(batch))
    engine.close()
    return engine, steps


def test_a_prompt_that_stops_for_a_snapshot_holds_up_no_decoding():
    _, steps = run_with_slots([[Request([1], 2), Request([2] * 60, 2), Request([3], 10)]], pages=32)
    running = [i for i, step in enumerate(steps) if 2 in step]
    assert running == list(range(running[0], running[0] + 10))


def test_a_prompt_that_stops_for_a_snapshot_keeps_its_room():
    engine, _ = run_with_slots([[Request([1] * 10, 1), Request([2] * 5, 1)]], pages=4)
    assert engine.stats().preemptions == 0


def test_a_prompt_of_whole_pages_finds_a_snapshot_the_second_time():
    engine, _ = run_with_slots([[Request([1] * 16, 1)]] * 2, pages=16)
    assert engine.stats().prefix_hit_tokens == 12


def test_prompts_that_stop_for_a_snapshot_share_a_step():
    _, steps = run_with_slots([[Request([1] * 7, 1), Request([2] * 6, 1)]], pages=16)
    assert steps == [{0: 4, 1: 4}, {0: 3, 1: 2}]


def test_a_system_prompt_gets_a_snapshot_once_a_second_request_has_shared_it():
    engine, steps = run_with_slots([[Request([1] * 9 + [question] * 6, 1)] for question in (2, 3, 4)], pages=16)
    assert [step[0] for step in steps] == [12, 3, 8, 4, 3, 4, 3]
    assert engine.stats().prefix_hit_tokens == 8


def test_equal_prompts_that_arrive_together_wait_a_step_for_the_first_ones_snapshot():
    _, steps = run_with_slots([[Request([1] * 6, 1)] * 3], pages=16)
    assert steps == [{0: 4}, {0: 2, 1: 2, 2: 2}]
