"""Two processes on loopback, with two devices each, against one process."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers

from tests.models import save_chat_checkpoint
from tests.server.harness import Client

WORKER = Path(__file__).with_name("worker.py")
PATIENCE = 600
LIMITS = ["--max-batch-prefill-tokens", "4", "--max-batch-size", "4"]


class Host:
    def __init__(self, stack, log, arguments, **variables):
        self._log = log
        variables |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(WORKER.parents[3])}
        command = [sys.executable, WORKER, *map(str, arguments)]
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables)
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)

    @property
    def log(self):
        return self._log.read_text()

    def status(self):
        return self.process.wait(PATIENCE)

    def logged(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while True:
            alive = self.process.poll() is None
            if match := re.search(pattern, self.log):
                return match
            assert alive and time.monotonic() < deadline, self.log
            time.sleep(0.05)


@pytest.fixture
def start(tmp_path, runtime):
    """Starts a host for each list of arguments. They share four devices."""
    if runtime != "jax":
        pytest.skip("only the JAX runtime runs on several hosts")

    def hosts(*commands, own_caches=False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        started = []
        for index, arguments in enumerate(commands):
            rank = {"COORDINATOR": f"127.0.0.1:{port}", "HOSTS": len(commands), "HOST": index}
            variables = {f"OPTIMUM_TPU_{name}": str(value) for name, value in rank.items() if len(commands) > 1}
            variables |= {"OPTIMUM_TPU_CACHE": str(tmp_path / f"cache{index}")} if own_caches else {}
            log = tmp_path / f"{index}-of-{len(commands)}.log"
            started.append(Host(stack, log, arguments, JAX_NUM_CPU_DEVICES=str(4 // len(commands)), **variables))
        return started

    with ExitStack() as stack:
        yield hosts


def reply_of(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.encode("Hello there")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :].tolist()
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def expected(chat_checkpoint):
    return reply_of(chat_checkpoint)


def serving(start, checkpoint):
    command = ["serve", "--model-id", checkpoint, *LIMITS, "--skip-warmup", "--hostname", "127.0.0.1", "--port", "0"]
    first, follower = start(command, command)
    return first, follower, Client(first.logged(r"Ready at (\S+)")[1])


@pytest.mark.long
def test_a_script_gives_one_process_s_tokens_and_the_follower_ends_with_it(start):
    first, follower = start(["script"], ["script"])
    assert (first.status(), follower.status()) == (0, 0), first.log + follower.log
    (alone,) = start(["script"])
    ours, theirs = (json.loads(host.logged(r"tokens: (.*)\n")[1]) for host in (first, alone))
    assert ours == theirs and ours[0] != ours[1] and "tokens:" not in follower.log


@pytest.mark.long
def test_the_server_gives_the_reference_s_tokens_and_fails_its_requests_when_the_follower_is_killed(
    start, chat_checkpoint, expected
):
    first, follower, client = serving(start, chat_checkpoint)
    tokens = client.generate("Hello there", max_new_tokens=8, details=True)["details"]["tokens"]
    assert [token["id"] for token in tokens] == expected[0] and "Listening" not in follower.log

    follower.process.send_signal(signal.SIGSTOP)  # so that the request is sure to be under way
    body = {"inputs": "Hello there", "parameters": {"max_new_tokens": 8, "details": True}}
    with client.send("/generate_stream", **body) as connection:
        while not client.metrics()["tgi_batch_current_size"]:
            time.sleep(0.05)
        follower.process.kill()
        text = connection.getresponse().read().decode()
    assert "start the command again on every host" in text and '"token"' not in text
    assert first.status() != 0 and "host 1 was lost" in first.log


@pytest.mark.long
def test_the_follower_stops_with_an_error_when_the_first_host_is_killed(start, chat_checkpoint):
    first, follower, _ = serving(start, chat_checkpoint)
    first.process.kill()
    assert follower.status() != 0


@pytest.mark.long
def test_the_first_host_alone_writes_a_batch_job_and_each_host_keeps_its_programs(
    start, chat_checkpoint, expected, tmp_path
):
    (tmp_path / "in.txt").write_text("Hello there\n")
    files = ["--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl"]
    command = ["batch", "--model-id", chat_checkpoint, *LIMITS, *files, "--max-new-tokens", "8"]
    entries = []
    for _ in range(2):
        first, follower = start(command, command, own_caches=True)
        assert (first.status(), follower.status()) == (0, 0), first.log + follower.log
        assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == expected[1]
        entries.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("cache?/*/*")})
        for path in tmp_path.glob("out.jsonl*"):
            path.unlink()
    assert entries[0] == entries[1] and list(tmp_path.glob("cache1/jax/*"))


@pytest.mark.long
def test_hosts_size_the_model_again_for_a_stored_head_that_the_config_ties(start, chat_checkpoint, expected, tmp_path):
    folder = shutil.copytree(chat_checkpoint, tmp_path / "tied")
    transformers.AutoConfig.from_pretrained(folder, tie_word_embeddings=True).save_pretrained(folder)
    _, _, client = serving(start, folder)
    tokens = client.generate("Hello there", max_new_tokens=8, details=True)["details"]["tokens"]
    assert [token["id"] for token in tokens] == expected[0]


@pytest.mark.long
def test_hosts_share_out_recurrent_states(start, tmp_path):
    folder = save_chat_checkpoint(tmp_path / "hybrid", model_type="qwen3_5_text")
    _, _, client = serving(start, folder)
    tokens = client.generate("Hello there", max_new_tokens=8, details=True)["details"]["tokens"]
    assert [token["id"] for token in tokens] == reply_of(folder)[0]
