"""One real server process for the tests that only send it requests, and transformers to compare it with."""

import shutil
from dataclasses import dataclass

import pytest
import torch
import transformers

from tests.server.harness import Client, Process

KEY = "sesame"


@pytest.fixture(scope="session")
def server(tmp_path_factory, chat_checkpoint, runtime):
    folder = tmp_path_factory.mktemp("server")
    snapshot = shutil.copytree(chat_checkpoint, folder / "snapshots" / ("c0" * 20))  # as the Hub's cache has it
    variables = {"API_KEY": KEY, "MAX_CLIENT_BATCH_SIZE": "4", "HTTP_PROCESSES": "2"}
    with Process(folder / "log", snapshot, runtime, **variables) as process:
        client = Client(process.url_after("Ready at"), KEY)
        compilations = client.metrics()["optimum_tpu_compilations_total"]
        yield client
        assert client.metrics()["optimum_tpu_compilations_total"] == compilations, "the warm-up missed a shape"
        assert "Traceback" not in process.log and KEY not in process.log


@dataclass(frozen=True)
class Greedy:
    prompt: list[int]
    ids: list[int]
    text: str
    logprobs: list[float]  # of the prompt's tokens but the first, and then of the generated ones
    top: list[list[float]]  # the two best at each generated token


@pytest.fixture(scope="session")
def greedy(chat_checkpoint):
    """What transformers makes of a prompt or a chat."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_checkpoint)

    @torch.no_grad()
    def run(prompt, count):
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        else:
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        scores = model(ids).logits[0, :-1].log_softmax(1)
        new, chosen = ids[0, len(prompt) :].tolist(), scores.gather(1, ids[0, 1:, None])[:, 0].tolist()
        top = scores[len(prompt) - 1 :].topk(2).values.tolist()
        return Greedy(prompt, new, tokenizer.decode(new, skip_special_tokens=True), chosen, top)

    return run
