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
_TRANSFORMERS = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print({_FIRST_TOKEN!r}, flush=True)
"""
_ANY_SUBJECT = f"""
import argparse, torch
from optimum_tpu.tools.bench.suite import Subject
from optimum_tpu.cli.arguments import add_load_arguments, load_options
add_load_arguments(parser := argparse.ArgumentParser())
args = parser.parse_args()
Subject(args.model_id, load_options(args)).ours().generate(torch.tensor([[1]]), max_new_tokens=1)
print({_FIRST_TOKEN!r}, flush=True)
"""


def measure(model_id: str, flags: Sequence[str] = (), repeats: int = 3) -> list[Result]:
    """Seconds from the start of a process; warm ones are the best of `repeats`. `flags` go to both commands.

    Call it before this process opens a TPU or fills a GPU, which the commands need for themselves.
    """
    generate = ["-m", "optimum_tpu", "generate", "--model-id", model_id, *flags, "--raw", "--prompt", _PROMPT]
    serve = ["-m", "optimum_tpu", "serve", "--model-id", model_id, *flags, "--hostname", "127.0.0.1", "--port", "0"]
    # The first of these runs also downloads the checkpoint, so that no other is timed with it.
    theirs = [_seconds(["-c", _TRANSFORMERS, model_id, _PROMPT], _FIRST_TOKEN, "off") for _ in range(1 + repeats)]
    results = []
    for name, arguments, sign, peers in (
        ("first token", [*generate, "--max-new-tokens", "1"], _FIRST_TOKEN, {"transformers": min(theirs[1:])}),
        ("server ready", serve, "Ready at", {}),
    ):
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (_seconds(arguments, sign, cache) for _ in range(1 + repeats))
        results += [Result(f"{name}, cold", cold, "s", peers), Result(f"{name}, warm", min(warm), "s", peers)]
    return results


def kernel_check(subject: str, flags: Sequence[str] = (), repeats: int = 3) -> Result:
    """Times a start with an empty cache, beside one whose cache holds the verdicts on the kernels and nothing else."""
    arguments = ["-c", _ANY_SUBJECT, "--model-id", subject, *flags]
    checked, spared = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            checked.append(_seconds(arguments, _FIRST_TOKEN, first))
            if not Path(first, verdicts.FOLDER).exists():
                raise InvalidInputError("`kernel-check` needs a tuned kernel, and this model has none on these devices")
            shutil.copytree(Path(first, verdicts.FOLDER), Path(second, verdicts.FOLDER))
            spared.append(_seconds(arguments, _FIRST_TOKEN, second))
    return Result("first token, cold", min(checked), "s", {"without the check": min(spared)})


def _seconds(arguments: list[str], sign: str, cache: str) -> float:
    """Until Python, run with these arguments, prints `sign`."""
    environment = os.environ | {disk_cache.VARIABLE: cache, "LOG_LEVEL": "info"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    started, line = time.perf_counter(), ""
    with subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            for line in process.stdout or ():
                if sign in line:
                    return time.perf_counter() - started
        finally:
            process.kill()
    raise DeviceError(f"a process that was being timed ended with status {process.returncode}: {line}")
