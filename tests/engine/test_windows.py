"""Window and chunk layers free the pages that they have left, and lose neither a result nor a prefix by it."""

import re
from array import array
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_tpu.engine.request import Request
from optimum_tpu.engine.scheduler import Scheduler
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.graph.retention import AllTokens, Table, Window
from optimum_tpu.loading import memory
from tests.engine.running import engine_of, scored_tokens_of
from tests.engine.toy import PACES, solo, toy_engine, toy_limits
from tests.models import prompts, reference

GLOBAL_AND_LOCAL = (Table(AllTokens(), 0), Table(Window(8), 1))


def run(engine, *requests):
    assert engine.complete(requests) == [solo(request, engine.limits.tables) for request in requests]


def hit_of(engine, prompt):
    before = engine.stats().prefix_hit_tokens
    run(engine, Request(prompt, 1))
    return engine.stats().prefix_hit_tokens - before


def test_a_prefix_that_the_window_has_left_is_a_hit_until_its_pages_are_reused():
    engine = toy_engine(toy_limits(64, 16, 4, 32, 32, tables=GLOBAL_AND_LOCAL))
    run(engine, Request([1] * 20 + [2] * 30, 4))
    assert hit_of(engine, [1] * 20 + [3]) == 20


def test_the_last_window_of_a_sequence_outlives_the_pages_before_it():
    engine = toy_engine(toy_limits(64, 64, 4, 64, 12, tables=GLOBAL_AND_LOCAL))
    run(engine, Request([1] * 48, 1))  # in one step, so that it has held all 12 pages
    run(engine, Request([2] * 32, 1))
    assert hit_of(engine, [1] * 48 + [3]) == 48
    assert hit_of(engine, [1] * 20 + [3]) == 0


def test_a_request_that_ends_does_not_publish_the_pages_that_it_has_freed():
    """A launch of eight steps leaves pages before the host has read their tokens, and another request takes them."""
    scheduler = Scheduler(toy_limits(64, 8, 1, 12, tables=(Table(Window(2)),), pace=PACES[8]))

    def sequence(prompt, new):
        return Sequence(Request(prompt, new), array("i", prompt), None, 0, print)

    first, second = sequence([1, 2], 9), sequence([3] * 8, 1)
    scheduler.add(first)
    assert [scheduler.schedule().repeats for _ in range(2)] == [1, 8]
    scheduler.add(second)
    assert scheduler.schedule().admitted == [second]
    first.tokens.extend([4] * 9)
    scheduler.remove(first)
    assert scheduler.cache.match(sequence(first.tokens[:8], 1)) <= 2
    assert scheduler.cache.match(sequence([*first.tokens, 5], 1)) == 10


def test_a_request_that_waits_starts_once_a_window_has_made_room():
    engine = toy_engine(toy_limits(64, 16, 1, 24, tables=(Table(Window(4)),), pace=PACES[1]))
    sizes = []
    engine.on_step = lambda report: sizes.append(report.sequences)
    run(engine, Request([1] * 28, 20), Request([2] * 12, 4))
    assert 2 in sizes[:4]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 12), st.booleans(), st.integers(8, 64), st.integers(1, 63), st.integers(4, 24), st.integers(0, 90)
)
def test_as_many_sequences_as_the_arithmetic_says_run_with_no_preemption(size, slides, length, prompt, step, pages):
    tables = (Table(AllTokens()), *[Table(Window(size, slides))] * 2)
    limits = toy_limits(64, step, 8, 10 + pages, tables=tables)
    prompt = min(prompt, length - 1)
    engine = toy_engine(limits)
    run(engine, *[Request([first] * prompt, length - prompt) for first in range(min(4, limits.sequences_held(length)))])
    assert engine.stats().preemptions == 0


LOCAL, GLOBAL = "sliding_attention", "full_attention"
MODELS = {
    "three tables in one pool": (
        "gemma3_text",
        {"layers": 3, "layer_types": [LOCAL, LOCAL, GLOBAL], "sliding_window": 20},
    ),
    "a pool each": ("mimo_v2_flash", {"layer_types": [GLOBAL, LOCAL, LOCAL], "sliding_window": 20}),
    "chunks": ("llama4_text", {"layers": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 40}),
}


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=[pytest.mark.long] * bool(i)) for i, x in enumerate(MODELS)]
)
def module(request):
    model_type, settings = MODELS[request.param]
    return reference(model_type, max_position_embeddings=512, **settings)


@pytest.fixture(scope="module")
def model(module, accelerate):
    """It has the memory in which a plain cache would hold 1,024 tokens, and pages of 16 on any platform."""
    changes = {"page_size": 16, "cache_tokens": 1024, "min_step_tokens": 8}
    with mock.patch.dict(memory._DEFAULTS, {name: replace(x, **changes) for name, x in memory._DEFAULTS.items()}):
        return accelerate(module, max_total_tokens=320, max_step_tokens=16, max_batch_size=8)


def fill_free_pages_with_nan(engine):
    """Empties the prefix cache, and spoils every page that no sequence holds."""
    cache, programs = engine._scheduler.cache, engine.executor.programs
    cache.forget_all()
    for store, (node,) in programs.stages._stores.items():
        pages = np.array(programs.arrays[node.name])
        pages[np.array(cache.pools[store.pool].holders) == 0] = np.nan
        programs.arrays[node.name] = programs.runtime.place(node, lambda _, pages=pages: torch.from_numpy(pages))


def assert_equal_to_transformers(model, module, rows, new, rounding):
    for row, scored in zip(rows, scored_tokens_of(model, [Request(row, new, logprobs=0) for row in rows])):
        tokens = [token.id for token in scored]
        logits = module(torch.tensor([row + tokens]), use_cache=False).logits[0, len(row) - 1 : -1]
        expected = logits.log_softmax(1).amax(1).tolist()
        assert [token.logprob for token in scored] == pytest.approx(expected, abs=10 * rounding)


def test_no_result_depends_on_a_page_that_was_freed(model, module, rounding, monkeypatch):
    engine = engine_of(model)
    monkeypatch.setattr(engine, "on_step", lambda _: fill_free_pages_with_nan(engine))
    assert_equal_to_transformers(model, module, prompts(5, 70, 101), 40, rounding)


def test_a_second_turn_resumes_from_the_pages_of_every_table(model, module, rounding):
    (history,) = prompts(150, seed=1)
    assert_equal_to_transformers(model, module, [history[:100]], 1, rounding)
    before = engine_of(model).stats().prefix_hit_tokens
    assert_equal_to_transformers(model, module, [history, history[:50]], 3, rounding)
    assert engine_of(model).stats().prefix_hit_tokens == before + 96 + 48


def test_an_engine_holds_the_count_that_plan_would_give_and_that_is_more_than_a_plain_cache(model, monkeypatch):
    engine, blueprint = engine_of(model), model._loaded.blueprint
    limits = blueprint.limits
    count = limits.sequences_held(320)
    made = sum(node.nbytes for arrays in blueprint.stages._stores.values() for node in arrays)
    assert made == blueprint.memory.allocated(limits) <= 1024 * blueprint.memory.per_token
    assert count > 1024 // 320
    sizes = []
    monkeypatch.setattr(engine, "on_step", lambda report: sizes.append(report.sequences))
    engine.complete([Request(row, 200) for row in prompts(*[120] * count, seed=2)])
    assert max(sizes) == count and engine.stats().preemptions == 0


@pytest.mark.optimized
def test_the_compiled_step_copies_no_array_that_layers_share(model, runtime):
    if runtime != "jax":
        pytest.skip("reads what JAX compiled")
    limits = engine_of(model).limits
    text = model._loaded.runtime.compile(model._loaded.blueprint.stages.build("layers", 8).graph).as_text()
    for pages in limits.pool_pages:
        pool = rf"= f32\[{pages},16,\d+\]\S* "
        assert re.search(pool + r"parameter\(", text) and not re.search(pool + r"copy\(", text)
