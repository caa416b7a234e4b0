"""A caller who waits for the compiler sees it work."""

import io
import sys
import threading

import pytest
import transformers

from optimum_tpu import progress
from tests.models import padded, prompts


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.shows_a_bar = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "Compiling" in text:
            self.shows_a_bar.set()
        return super().write(text)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_first_call_shows_a_bar_while_it_compiles_and_a_second_shows_none(accelerate, llama, monkeypatch, enabled):
    model, terminal = accelerate(llama), Terminal()
    runtime = model._loaded.runtime
    compile = runtime.compile
    monkeypatch.setattr(runtime, "compile", lambda graph: (terminal.shows_a_bar.wait(60 * enabled), compile(graph))[1])
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", enabled)
    monkeypatch.setattr(sys, "stderr", terminal)
    model.generate(**padded(prompts(1)), max_new_tokens=1)
    assert ("Compiling:   0%" in terminal.getvalue()) == enabled
    terminal.shows_a_bar.clear()
    model.generate(**padded(prompts(1)), max_new_tokens=1)
    assert not terminal.shows_a_bar.is_set()
