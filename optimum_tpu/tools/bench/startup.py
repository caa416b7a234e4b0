"""How long a new process takes to its first token, and a server to be ready: with an empty cache, and then again."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from optimum_tpu import disk_cache
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.loading import verdicts
from optimum_tpu.tools.bench.results import Result

_PROMPT = "What is a TPU? Answer in two sentences."
_FIRST_TOKEN = "the first after"  # `generate` prints this on its last token, which here is its first
_SERVER_READY = "Ready at"
_TRANSFORMERS_SCRIPT = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print({_FIRST_TOKEN!r}, flush=True)
"""
# Unlike the `generate` command, it takes the name of a shape too.
_SUBJECT_SCRIPT = f"""
import argparse, torch
from optimum_tpu.tools.bench.subject import Subject
from optimum_tpu.cli.arguments import add_load_arguments, load_options
parser = argparse.ArgumentParser()
add_load_arguments(parser)
args = parser.parse_args()
model = Subject(args.model_id, load_options(args)).load_ours()
model.generate(torch.tensor([[1]]), max_new_tokens=1)
print({_FIRST_TOKEN!r}, flush=True)
"""


def measure(model_id: str, flags: Sequence[str] = (), repeats: int = 3) -> list[Result]:
    """Measures seconds from the start of a process. Warm ones are the best of `repeats`. `flags` go to both commands.

    Call it before this process opens a TPU or fills a GPU, which the commands need for themselves.
    """
    theirs = ["-c", _TRANSFORMERS_SCRIPT, model_id, _PROMPT]
    _seconds_until(_FIRST_TOKEN, theirs, cache="off")  # downloads the checkpoint, so that no timed run does
    their_seconds = min(_seconds_until(_FIRST_TOKEN, theirs, cache="off") for _ in range(repeats))

    model = ["--model-id", model_id, *flags]
    generate = ["-m", "optimum_tpu", "generate", *model, "--raw", "--prompt", _PROMPT, "--max-new-tokens", "1"]
    serve = ["-m", "optimum_tpu", "serve", *model, "--hostname", "127.0.0.1", "--port", "0"]
    return [
        *_cold_and_warm("first token", _FIRST_TOKEN, generate, repeats, peers={"transformers": their_seconds}),
        *_cold_and_warm("server ready", _SERVER_READY, serve, repeats, peers={}),
    ]


def kernel_check(subject: str, flags: Sequence[str] = (), repeats: int = 3) -> Result:
    """Times a start with an empty cache, beside one whose cache holds the verdicts on the kernels and nothing else."""
    arguments = ["-c", _SUBJECT_SCRIPT, "--model-id", subject, *flags]
    with_check = []
    without_check = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as first_cache, tempfile.TemporaryDirectory() as second_cache:
            with_check.append(_seconds_until(_FIRST_TOKEN, arguments, first_cache))
            kept_verdicts = Path(first_cache, verdicts.FOLDER)
            if not kept_verdicts.exists():
                raise InvalidInputError("`kernel-check` needs a tuned kernel, and this model has none on these devices")
            shutil.copytree(kept_verdicts, Path(second_cache, verdicts.FOLDER))
            without_check.append(_seconds_until(_FIRST_TOKEN, arguments, second_cache))
    return Result("first token, cold", min(with_check), "s", {"without the check": min(without_check)})


def _cold_and_warm(name: str, marker: str, arguments: list[str], repeats: int, peers: dict[str, float]) -> list[Result]:
    """Times a command with an empty cache, and then with the cache that it filled."""
    with tempfile.TemporaryDirectory() as cache:
        cold = _seconds_until(marker, arguments, cache)
        warm = min(_seconds_until(marker, arguments, cache) for _ in range(repeats))
    return [Result(f"{name}, cold", cold, "s", peers), Result(f"{name}, warm", warm, "s", peers)]


def _seconds_until(marker: str, arguments: list[str], cache: str) -> float:
    """Returns how long Python, run with these arguments, takes to print `marker`. The process is then killed."""
    environment = os.environ | {disk_cache.VARIABLE: cache, "LOG_LEVEL": "info"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    line = ""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            for line in process.stdout or ():
                if marker in line:
                    return time.perf_counter() - started
        finally:
            process.kill()
    raise DeviceError(f"a process that was being timed ended with status {process.returncode}: {line}")
