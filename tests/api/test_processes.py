"""A model in a process that forks, or that loads one model after another."""

import multiprocessing
import subprocess
import sys

import pytest
import torch

from optimum_tpu import DeviceError

LOAD_AND_CLOSE = """
import gc, sys, psutil, torch
from optimum_tpu import AutoModelForCausalLM

for _ in range(17):
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], tensor_parallel=1, max_step_tokens=8, max_batch_size=4)
    model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3)
    model.close()
    del model
    gc.collect()
    print(psutil.Process().memory_info().rss / 2**20)
"""


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("attempt", ["generate", "forward", "load"])
def test_a_forked_child_is_told_to_use_spawn(model, accelerate, llama, attempt):
    ids = torch.tensor([[5]])
    fork = multiprocessing.get_context("fork")
    attempts = {
        "generate": lambda: model.generate(ids),
        "forward": lambda: model(ids),
        "load": lambda: accelerate(llama),
    }
    before = model.generate(ids, max_new_tokens=2)

    def child():
        with pytest.raises(DeviceError, match="spawn"):
            attempts[attempt]()

    process = fork.Process(target=child, daemon=True)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0 and torch.equal(model.generate(ids, max_new_tokens=2), before)


@pytest.mark.long
def test_loading_and_closing_leaves_no_memory_behind(chat_checkpoint, monkeypatch):
    """With no cache, each round traces and compiles. The first ones also fill the frameworks' own caches."""
    monkeypatch.setenv("OPTIMUM_TPU_CACHE", "off")
    output = subprocess.run([sys.executable, "-c", LOAD_AND_CLOSE, chat_checkpoint], capture_output=True, check=True)
    mebibytes = list(map(float, output.stdout.split()))
    assert (min(mebibytes[-3:]) - min(mebibytes[1:4])) / 13 < 2.5, mebibytes
