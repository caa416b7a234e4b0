"""`make test-tpu-path`: what can be known of the TPU's path with neither a TPU nor its compiler."""

import pytest

from tests.tpu_path import interpreter


@pytest.fixture
def launches(monkeypatch):
    """The kernels that the test runs in the interpreter. A race in any of them fails the test."""
    launches = interpreter.patch(monkeypatch)
    yield launches
    assert not any(launch.races_found for launch in launches)
