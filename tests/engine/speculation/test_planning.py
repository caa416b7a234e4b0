"""How many drafts are made, on the toy device. That they change no reply is in `test_scheduler.py`."""

from unittest import mock

import pytest

from optimum_tpu.engine.limits import Limits, Pace
from optimum_tpu.engine.request import Request
from optimum_tpu.graph.retention import Table, Window
from tests.engine.toy import VOCABULARY, Oracle, solo, toy_engine, toy_speculation

LLAMA_8B = Pace(weights=0.0056, per_sequence=2.6e-5)
TOKENS = 400


def run(is_wrong, sequences=1, pace=LLAMA_8B, **others):
    """Returns the engine's figures, and the steps that it ran."""
    stats, launches = launches_of(is_wrong, sequences, pace, **others)
    return stats, sum(launches)


def launches_of(is_wrong, sequences=1, pace=LLAMA_8B, **others):
    """Returns the engine's figures, and how many steps each launch had."""
    limits = Limits(VOCABULARY, 512, 16, 16, 8, (64 * sequences,), pace=pace, max_drafts=4, **others)
    engine, reports = toy_engine(limits), []
    engine.speculation = toy_speculation(is_wrong, limits.tables, max_drafts=4)
    engine.on_step = reports.append
    requests = [Request([row], TOKENS) for row in range(sequences)]
    assert engine.complete(requests) == [solo(request, limits.tables) for request in requests]
    engine.close()
    return engine.stats(), [report.repeats for report in reports]


@pytest.mark.parametrize("others", [{}, {"state_slots": 32}, {"tables": (Table(Window(3)),)}], ids=str)
def test_drafts_that_are_right_save_their_steps(others):
    stats, steps = run(lambda _: False, **others)
    assert stats.accepted_tokens == stats.drafted_tokens == TOKENS - steps
    assert steps < TOKENS / 4.5


def test_a_launch_goes_on_past_a_rejected_draft_without_the_host():
    stats, launches = launches_of(lambda position: position % 12 == 0)
    assert stats.accepted_tokens < stats.drafted_tokens
    assert sum(launches) < TOKENS / 3.5 and len(launches) < sum(launches) / 2.5


def test_a_drafter_that_takes_time_is_asked_for_one_step_at_a_time(monkeypatch):
    monkeypatch.setattr(Oracle, "seconds", lambda *_: 1e-4)
    _, launches = launches_of(lambda _: False)
    assert TOKENS / 5 < len(launches) <= sum(launches) < TOKENS / 4.5


def test_drafts_that_are_always_wrong_are_seldom_tried():
    with mock.patch.object(Oracle, "propose", autospec=True, side_effect=Oracle.propose) as propose:
        stats, steps = run(lambda _: True)
    assert stats.accepted_tokens == 0 < propose.call_count < steps / 12


def test_drafting_starts_again_when_the_text_becomes_easy():
    stats, _ = run(lambda position: position < TOKENS / 2)
    assert stats.accepted_tokens > TOKENS / 3


def test_drafting_stops_soon_when_the_text_becomes_hard():
    with mock.patch.object(Oracle, "propose", autospec=True, side_effect=Oracle.propose) as propose:
        run(lambda position: position >= TOKENS / 2)
    easy_steps = TOKENS / 2 / 5
    assert propose.call_count - easy_steps < TOKENS / 2 / 3


def test_a_batch_that_is_bound_by_arithmetic_gets_no_drafts():
    pace = Pace(weights=0.01, per_sequence=0.004)
    assert run(lambda _: False, 1, pace)[0].drafted_tokens > 0
    assert run(lambda _: False, 6, pace)[0].drafted_tokens == 0
