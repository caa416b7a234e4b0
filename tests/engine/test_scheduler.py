"""The real scheduler, packing and step loop, over a toy device whose next token hashes all that a sequence cached.

Where the limits ask for it, the device also keeps each sequence's tokens in a slot, and demands that both agree.
"""

import subprocess
import sys
from collections import Counter
from functools import cache
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.limits import MAX_REPEATS, Limits, Pace
from optimum_tpu.engine.request import NO_TOKEN, NoTokenError, Request
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.executor.packing import packed_size, repeated, unpack
from optimum_tpu.graph import build as b
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import closed

VOCABULARY, EOS = 7, 6
PACES = {1: Pace(weights=1), 3: Pace(weights=0.004), MAX_REPEATS: Pace()}  # by the repeats that they allow


@pytest.fixture(scope="module", autouse=True)
def retire_at_once():
    with mock.patch("optimum_tpu.engine.engine._LINGER_SECONDS", 0):
        yield


def next_token(tokens):
    return hash(tuple(map(int, tokens))) % VOCABULARY


@cache
def graph_of_repeats(limits, bucket):
    packed = b.placeholder("batch", (packed_size(limits, bucket),), torch.int32)
    return closed(repeated(*unpack(packed, limits, bucket), limits))


class ToyPrograms:
    compilations = 0

    def __init__(self, limits):
        self.limits, self.arrays = limits, {"drawn": np.zeros((MAX_REPEATS, limits.max_batch_size), int)}
        self.stages, self.runtime = (
            SimpleNamespace(limits=limits, width=32, has_pages=True),
            SimpleNamespace(read=np.asarray, start_read=id),
        )
        self.compile = self.drop_state = self.close = lambda *_: None
        self.cache = np.full((limits.pages + 1, limits.page_size), -1)  # the last takes the writes that are dropped
        self.slots = [None] * limits.state_slots + [[]]

    def layers(self, tokens, step):
        real = range(step.starts[-1])
        ids = [self.arrays["tokens"][tokens.pending_rows[i]] if tokens.is_pending[i] else tokens.ids[i] for i in real]
        for i in real:
            self.cache[step.pages[i], step.positions[i] % self.limits.page_size] = ids[i]
        self.hidden = [self.cache[step.table[step.owners[i]]].ravel()[: step.positions[i] + 1] for i in real]
        if self.limits.state_slots:
            count = step.count[0]
            assert all(slot >= len(self.slots) for slot in step.write_slots[count:])
            for i in range(count):  # one after another, as a kernel may that writes in place
                if step.pages[step.starts[i]] == self.limits.pages:  # it sits this repeat out
                    assert step.write_slots[i] >= len(self.slots)
                    continue
                assert step.write_slots[i] < self.limits.state_slots
                assert step.write_slots[i] not in np.delete(step.read_slots[:count], i)
                state = self.slots[step.read_slots[i]] + ids[step.starts[i] : step.starts[i + 1]]
                assert state == self.hidden[step.starts[i + 1] - 1].tolist()
                self.slots[step.write_slots[i]] = state

    def run(self, name, size=0, **uploads):
        arrays = self.arrays
        arrays |= uploads
        if name == "layers":
            if not uploads:
                (batch,) = graph_of_repeats(self.limits, size).run(evaluate, [torch.from_numpy(arrays["batch"])])
                arrays["batch"] = batch.numpy()
            self.layers(*unpack(arrays["batch"], self.limits, size))
        elif name == "copy_page":
            source, target = arrays["pages"]
            self.cache[target] = self.cache[source]
        elif name == "head":
            arrays["tokens"] = np.array([next_token(self.hidden[place]) for place in arrays["places"]])
            arrays["drawn"] = np.vstack([arrays["drawn"][1:], np.resize(arrays["tokens"], self.limits.max_batch_size)])
        elif name == "gather":
            arrays["gathered"] = arrays["tokens"][:, None]


def solo(request):
    new = []
    while len(new) < request.max_new_tokens and not set(new) & set(request.eos_token_ids):
        new.append(next_token([*request.prompt, *new]))
    return new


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


@pytest.mark.parametrize("with_slots", [False, True], ids=["pages", "pages and slots"])
@pytest.mark.parametrize("repeats", PACES)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(arrivals(), min_size=1, max_size=12), st.integers(1, 4), st.integers(0, 9), st.integers(4, 9))
def test_nothing_is_lost_or_shared_wrongly_and_each_result_equals_its_solo_run(
    with_slots, repeats, jobs, page_size, spare, step_tokens
):
    pages = ceil_div(20, page_size) + spare
    limits = Limits(VOCABULARY, 20, 4, step_tokens, page_size, pages, state_slots=8 * with_slots, pace=PACES[repeats])
    engine, clock, faults = Engine(DeviceExecutor(ToyPrograms(limits))), [0], []
    scheduler, waiting = engine._scheduler, sorted(jobs, key=lambda job: job.step)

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
        pages, slots = scheduler.cache.pages, scheduler.cache.slots
        audit(pages.pool, limits.pages, [page for sequence in scheduler.running for page in pages.tables[sequence]])
        if with_slots:
            audit(slots.pool, limits.state_slots, [slots.slots[sequence] for sequence in scheduler.running])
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
            assert tokens == solo(request)[: len(tokens)]
            continue
        assert last.finish in ("eos", "length") and tokens == solo(request)
        if request.logits:
            ends = range(len(request.prompt) - request.logits + 1, len(request.prompt) + 1)
            assert [logits[0] for logits in last.logits] == [next_token(request.prompt[:end]) for end in ends]


@pytest.mark.parametrize("with_slots", [False, True], ids=["pages", "pages and slots"])
def test_a_decode_loop_that_asks_for_logits_runs_each_token_once(with_slots):
    limits = Limits(VOCABULARY, 20, 4, 8, 4, 8, state_slots=8 * with_slots)
    engine, tokens, run = Engine(DeviceExecutor(ToyPrograms(limits))), [1, 2, 3], []
    engine.on_step = lambda report: run.append(report.tokens)
    for _ in range(10):
        (update,) = engine.stream([Request(tokens, 0, logits=1)])
        tokens = [*tokens, int(update.logits[0][0])]
    engine.close()
    assert run == [3] + [1] * 9


@pytest.mark.parametrize("with_slots", [False, True], ids=["pages", "pages and slots"])
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), max_size=12))
def test_beams_that_fork_share_what_they_have_computed(with_slots, parents):
    limits = Limits(VOCABULARY, 20, 4, 8, 5, 64, state_slots=8 * with_slots)
    engine, beams, run = Engine(DeviceExecutor(ToyPrograms(limits))), [[1]] * 4, []
    list(engine.stream([Request(beams[0], 0, logits=1)]))
    engine.on_step = lambda report: run.append(report.tokens)
    for chosen in parents:
        beams = [[*beams[parent], token] for token, parent in enumerate(chosen)]
        for update in engine.stream([Request(beam, 0, logits=1) for beam in beams]):
            assert update.logits[0][0] == next_token(beams[update.index])
    engine.close()
    pages_filled = len(beams[0]) // 5  # whoever fills a page renames it, and its siblings compute it again
    assert sum(run) <= 4 * len(parents) + 3 * 4 * pages_filled


def steps_of(requests, **limits):
    engine, reports = Engine(DeviceExecutor(ToyPrograms(Limits(VOCABULARY, 64, 4, 16, 4, 32, **limits)))), []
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
    expected, draw = solo(Request([1], 4)), next_token
    monkeypatch.setitem(globals(), "next_token", lambda tokens: NO_TOKEN if len(tokens) == 5 else draw(tokens))
    engine, tokens = Engine(DeviceExecutor(ToyPrograms(Limits(VOCABULARY, 64, 4, 16, 4, 32)))), []
    with pytest.raises(NoTokenError):
        for update in engine.stream([Request([1], 12)]):
            tokens += update.tokens
    assert tokens == expected


def test_a_request_that_waits_for_room_is_not_matched_again_at_every_step():
    engine = Engine(DeviceExecutor(ToyPrograms(Limits(VOCABULARY, 64, 4, 16, 4, 16, pace=PACES[1]))))
    requests = [Request([1] * 20, 40), Request([2] * 60, 1)]
    with mock.patch.object(engine._scheduler.cache, "match", wraps=engine._scheduler.cache.match) as match:
        assert engine.complete(requests) == [solo(request) for request in requests]
    assert match.call_count == 3


def run_with_a_newcomer(crowd, newcomers, pages):
    """Submits the newcomers after the crowd's tenth step. Returns the engine, and the prompts in each later step."""
    executor = DeviceExecutor(ToyPrograms(Limits(VOCABULARY, 64, 4, 16, 4, pages, pace=PACES[1])))
    engine, steps, forward, replies = Engine(executor), [], executor.forward, [[] for _ in newcomers]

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
    executor = DeviceExecutor(ToyPrograms(Limits(VOCABULARY, 64, 4, 16, 4, 64)))
    engine, started, forward, updates = Engine(executor), [], executor.forward, SimpleQueue()
    executor.forward = lambda step: (started.extend(x.request for x in step.admitted), forward(step))
    requests = [Request([1, 2], 5 + 7 * index % 11) for index in range(20)]
    for submitted in [requests] if together else [[request] for request in requests]:
        engine.submit(submitted, lambda update: update.finish and updates.put(update))
    assert all(updates.get(timeout=60).finish == "length" for _ in requests)
    engine.close()
    assert started == requests and engine.stats().preemptions == 0


def test_the_pages_of_a_reply_serve_the_next_turn():
    engine = Engine(DeviceExecutor(ToyPrograms(Limits(VOCABULARY, 64, 4, 16, 4, 32))))
    (reply,) = engine.complete([Request([1, 2], 19)])
    next_turn = Request([1, 2, *reply, 3], 2)
    assert engine.complete([next_turn]) == [solo(next_turn)] and engine.stats().prefix_hit_tokens == 20


def test_the_engine_imports_neither_torch_nor_jax():
    code = "import sys, optimum_tpu.engine.engine; sys.exit(bool({'torch', 'jax'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def run_with_slots(requests, pages):
    """Returns the engine, and the size of each sequence's chunk in each step."""
    limits = Limits(VOCABULARY, 64, 4, 16, 4, pages, state_slots=8, pace=PACES[1])
    executor = DeviceExecutor(ToyPrograms(limits))
    steps, forward = [], executor.forward
    executor.forward = lambda step: (
        steps.append({x.sequence.index: x.stop - x.start for x in step.chunks}),
        forward(step),
    )
    engine = Engine(executor)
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
