"""The server on a thread of the tests' process, over a real engine whose tokens and steps a test can dictate."""

import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from optimum_tpu.loading.load import load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from tests.models import SMALL_LIMITS, byte_tokenizer
from tests.server.harness import MAX_TOTAL_TOKENS, PATIENCE, Client, wait_for

EOS = 2


@pytest.fixture(scope="session")
def loaded(chat_checkpoint, runtime):
    options = LoadOptions(runtime=runtime, max_total_tokens=MAX_TOTAL_TOKENS, **SMALL_LIMITS)
    return load_pretrained(str(chat_checkpoint), options)


@pytest.fixture
def serve(loaded):
    """Starts the test's one server. Whatever the test does, the engine must be left with nothing."""
    with ExitStack() as stack:

        def start(tokenizer=None, generation_config=None, **options):
            settings = Settings(port=0, **options)
            checkpoint = replace(loaded, generation_config=generation_config or loaded.generation_config)
            model = TextModel(checkpoint, Tokenizer(tokenizer or byte_tokenizer()))
            return Client(stack.enter_context(in_background(settings, model, "tiny")), settings.api_key)

        yield start
    wait_for(lambda: not (stats := loaded.engine.stats()).running and not stats.waiting and not stats.used_pages)


@pytest.fixture
def client(serve):
    return serve()


class _Script:
    """Allows only the next token of the script, and that only if the request's own grammar does."""

    def __init__(self, tokens, grammar):
        self._tokens, self._grammar = [*tokens, EOS], grammar

    def allowed(self):
        mask = np.zeros(9, np.uint32)
        mask[self._tokens[0] // 32] = 1 << self._tokens[0] % 32
        return mask.view(np.int32) & (self._grammar.allowed()[:9] if self._grammar else -1)

    def advance(self, token):
        del self._tokens[0]
        if self._grammar:
            self._grammar.advance(token)


@pytest.fixture
def say(loaded, monkeypatch):
    """`say(text or tokens)` makes the model answer every later request with that, and then EOS."""
    submit = loaded.engine.submit

    def say(reply, tokenizer=None):
        tokens = (tokenizer or byte_tokenizer()).encode(reply) if isinstance(reply, str) else reply

        def scripted(requests, listener):
            return submit([replace(x, constraint=_Script(tokens, x.constraint)) for x in requests], listener)

        monkeypatch.setattr(loaded.engine, "submit", scripted)

    return say


class _Steps:
    def __init__(self, forward):
        self._forward, self._permits = forward, threading.Semaphore(0)
        self.begun = 0

    def __call__(self, chunks):
        self.begun += 1
        assert self._permits.acquire(timeout=PATIENCE)
        self._forward(chunks)

    def allow(self, count=10**6):
        self._permits.release(count)


@pytest.fixture
def steps(serve, loaded, monkeypatch):
    """Holds each step of the engine until the test allows it."""
    steps = _Steps(loaded.engine.executor.forward)
    monkeypatch.setattr(loaded.engine.executor, "forward", steps)
    yield steps
    steps.allow()
