"""The server with a template that writes every part of a conversation, and the prompts that reach its engine."""

import pytest

from tests.models import byte_tokenizer
from tests.server.agents.script import TEMPLATE


@pytest.fixture
def client(serve):
    return serve(byte_tokenizer(TEMPLATE))


@pytest.fixture
def prompts(loaded, monkeypatch):
    """The text of each prompt so far. A test asks for it before it calls `say`."""
    submit = loaded.engine.submit
    tokenizer = byte_tokenizer()
    texts = []

    def recorded(requests, listener):
        texts.extend(tokenizer.decode(list(request.prompt)) for request in requests)
        return submit(requests, listener)

    monkeypatch.setattr(loaded.engine, "submit", recorded)
    return texts
