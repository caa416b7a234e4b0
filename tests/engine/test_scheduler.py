"""The real scheduler, packing and step loop, over a toy device whose next token hashes all that a sequence cached.

Where the limits ask for it, the device also keeps each sequence's tokens in a slot, and demands that both agree.
"""

import subprocess
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.executor.packing import unpack

VOCABULARY, EOS = 7, 6


def next_token(tokens):
    return hash(tuple(map(int, tokens))) % VOCABULARY


class ToyPrograms:
    compilations = 0

    def __init__(self, limits):
        self.limits, self.arrays = limits, {}
        self.stages, self.runtime = (
            SimpleNamespace(limits=limits, width=32),
            SimpleNamespace(read=np.asarray, start_read=id),
        )
        self.compile = self.drop_state = self.close = lambda *_: None
        self.cache = np.full((limits.pages, limits.page_size), -1)
        self.slots = [None] * limits.state_slots + [[]]

    def layers(self, tokens, step):
        real = range(step.starts[-1])
        ids = [self.arrays["tokens"][tokens.pending_rows[i]] if tokens.is_pending[i] else tokens.ids[i] for i in real]
        for i in real:
            self.cache[step.pages[i], step.positions[i] % self.limits.page_size] = ids[i]
        self.hidden = [self.cache[step.table[step.owners[i]]].ravel()[: step.positions[i] + 1] for i in real]
        if self.limits.has_sequence_state:
            count = step.count[0]
            assert all(slot >= len(self.slots) for slot in step.write_slots[count:])
            for i in range(count):  # one after another, as a kernel may that writes in place
                assert step.write_slots[i] < self.limits.state_slots
                assert step.write_slots[i] not in np.delete(step.read_slots[:count], i)
                state = self.slots[step.read_slots[i]] + ids[step.starts[i] : step.starts[i + 1]]
                assert state == self.hidden[step.starts[i + 1] - 1].tolist()
                self.slots[step.write_slots[i]] = state

    def run(self, name, size=0, batch=None, rows=None):
        if name == "layers":
            self.layers(*unpack(batch, self.limits, size))
        elif name == "head":
            self.arrays["tokens"] = np.array([next_token(self.hidden[row]) for row in rows])
        elif name == "gather":
            self.arrays["gathered"] = self.arrays["tokens"][:, None]


def solo(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_new_tokens and EOS not in tokens[len(request.prompt) :]:
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt) :]


@st.composite
def arrivals(draw):
    """Prompts from two letters share many prefixes. Some requests ask for logits, as hand-written loops do."""
    prompt = draw(st.lists(st.integers(0, 1), min_size=1, max_size=12))
    new, logits = draw(st.integers(0, 8)), draw(st.integers(0, len(prompt)))
    request = Request(prompt, new, eos_token_ids={EOS}, logits=0 if new else logits)
    return SimpleNamespace(request=request, step=draw(st.integers(0, 15)), cancel=draw(st.none() | st.integers(0, 8)))


@pytest.mark.parametrize("with_slots", [False, True], ids=["pages", "pages and slots"])
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(arrivals(), min_size=1, max_size=12), st.integers(1, 4), st.integers(0, 3), st.integers(4, 9))
def test_nothing_is_lost_or_shared_wrongly_and_each_result_equals_its_solo_run(
    with_slots, jobs, page_size, spare, step_tokens
):
    limits = Limits(
        VOCABULARY, 20, 4, step_tokens, page_size, ceil_div(20, page_size) + spare, has_sequence_state=with_slots
    )
    engine, clock, faults = Engine(DeviceExecutor(ToyPrograms(limits))), [0], []
    scheduler, waiting = engine._scheduler, sorted(jobs, key=lambda job: job.step)

    def submit(job):
        job.updates, job.ended = [], threading.Event()
        job.handles = engine.submit([job.request], lambda x: (job.updates.append(x), x.finish and job.ended.set()))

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
    for job in jobs:
        request, (*earlier, last) = job.request, job.updates
        assert job.ended.is_set() and not any(update.finish for update in earlier)
        tokens = [update.token.id for update in job.updates if update.token]
        if last.finish == "cancelled":
            assert tokens == solo(request)[: len(tokens)]
            continue
        assert last.finish in ("eos", "length") and tokens == solo(request)
        if request.logits:
            ends = range(len(request.prompt) - request.logits + 1, len(request.prompt) + 1)
            assert last.logits[:, 0].tolist() == [next_token(request.prompt[:end]) for end in ends]


@pytest.mark.parametrize("with_slots", [False, True], ids=["pages", "pages and slots"])
def test_a_decode_loop_that_asks_for_logits_runs_each_token_once(with_slots):
    limits = Limits(VOCABULARY, 20, 4, 8, 4, 8, has_sequence_state=with_slots)
    engine, tokens, run = Engine(DeviceExecutor(ToyPrograms(limits))), [1, 2, 3], []
    engine.on_step = lambda report: run.append(report.tokens)
    for _ in range(10):
        (update,) = engine.stream([Request(tokens, 0, logits=1)])
        tokens = [*tokens, int(update.logits[0, 0])]
    engine.close()
    assert run == [3] + [1] * 9


def test_the_engine_imports_neither_torch_nor_jax():
    code = "import sys, optimum_tpu.engine.engine; sys.exit(bool({'torch', 'jax'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def run_with_slots(requests, pages):
    """Returns the engine, and the size of each sequence's chunk in each step."""
    executor = DeviceExecutor(ToyPrograms(Limits(VOCABULARY, 64, 4, 16, 4, pages, has_sequence_state=True)))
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
