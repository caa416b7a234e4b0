"""One small model for all of these tests, and the command run in this process."""

import json

import pytest

LIMITS = {"tensor_parallel": 1, "max_step_tokens": 16, "max_batch_size": 4}
FLAGS = ["--num-shard", "1", "--max-batch-prefill-tokens", "16", "--max-batch-size", "4"]


@pytest.fixture(scope="session")
def small_flags(chat_checkpoint, runtime):
    return ["--model-id", str(chat_checkpoint), "--runtime", runtime, *FLAGS]


@pytest.fixture(scope="session")
def batch_model(chat_checkpoint, runtime):
    from optimum_tpu import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(chat_checkpoint, runtime=runtime, **LIMITS)


@pytest.fixture(scope="session")
def batch_tokenizer(chat_checkpoint):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(chat_checkpoint)


@pytest.fixture
def loads(batch_model, monkeypatch):
    """Jobs get the model that is already compiled, and leave it open. Lists the loads that they ask for."""
    asked = []
    monkeypatch.setattr("optimum_tpu.text.model.load_pretrained", lambda *x: asked.append(x) or batch_model._loaded)
    monkeypatch.setattr(type(batch_model._loaded.engine), "close", lambda engine: None)
    return asked


@pytest.fixture
def command(loads, small_flags, tmp_path, monkeypatch, capsys):
    """Runs `optimum-tpu batch` in a scratch folder. Returns its exit status and what it printed."""
    from optimum_tpu.cli import main

    monkeypatch.chdir(tmp_path)
    return lambda line, *more: (main(["batch", *small_flags, *line.split(), *more]), capsys.readouterr().err)


@pytest.fixture
def results():
    """The lines of an output, in the input's order."""
    return lambda path: sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda line: line["row"])
