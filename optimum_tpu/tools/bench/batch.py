"""What a batch job costs beyond the engine: memory as the input grows, and throughput."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import psutil
import tokenizers
import transformers

from optimum_tpu import disk_cache
from optimum_tpu.batch.job import Job
from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import OptimumTPUError
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.model import load_text_model
from optimum_tpu.tools.bench.results import Result

# Few tokens and many bytes: the rows run quickly, and a job that kept them would grow by a kilobyte for each.
_LONG_WORDS = [f"{i:02}" * 128 for i in range(64)]
_WORDS = "the a of river stone light morning city north paper quiet under garden machine winter story".split()
_WARM_UP_ROWS = 16
_SAMPLE_SECONDS = 0.02


def peak_memory(sizes: Sequence[int] = (10_000, 100_000)) -> list[Result]:
    """Measures the command's peak memory at each number of rows, in a process of its own.

    It runs a toy model on the CPU, whose weights can hide no growth.
    """
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        model = _save_toy_model(Path(scratch, "model"))

        def measure(name: str, rows: int) -> float:
            prompts = (" ".join(rng.choices(_LONG_WORDS, k=4)) for _ in range(rows))
            return _peak_mebibytes(model, _write(Path(scratch, f"{name}.jsonl"), prompts))

        measure("warm-up", _WARM_UP_ROWS)  # fills the compile cache
        peaks = [measure(str(index), size) for index, size in enumerate(sizes)]
    return [
        Result(f"batch job, peak memory at {size:,} rows", peak, "MiB", details={"of the smallest": peak / peaks[0]})
        for size, peak in zip(sizes, peaks)
    ]


def throughput(
    model_id: str, options: LoadOptions, rows: int = 96, new_tokens: int = 24, rounds: int = 2
) -> list[Result]:
    """Measures a job from file to file, beside the engine given the same requests. The best round of each counts."""
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(_WORDS, k=rng.randint(4, 24))) for _ in range(rows)]
    settings = Settings.of(max_new_tokens=new_tokens, temperature=0, repetition_penalty=1)
    job_rates = []
    engine_rates = []
    with tempfile.TemporaryDirectory() as scratch, load_text_model(model_id, options) as model:
        inputs = [Input.scan(_write(Path(scratch, "prompts.jsonl"), prompts), settings)]
        requests = [model.request(prompt, settings.parameters) for prompt in prompts]
        model.loaded.warm_up()  # a job's first steps take whatever shape the rows read so far give them
        for index in range(rounds + 1):  # the first fills the prefix cache for both, and does not count
            engine_rates.append(_rate(len(update.tokens) for update in model.engine.stream(requests)))
            with closing(Job(model_id, options, inputs, settings, Path(scratch, f"{index}.jsonl"))) as job:
                job_rates.append(_rate(result["completion_tokens"] for result in job.run(model)))
    name = f"batch job, {rows} rows of up to {new_tokens} new tokens"
    return [Result(name, max(job_rates[1:]), "tokens/s", peers={"engine": max(engine_rates[1:])})]


def _rate(token_counts: Iterable[int]) -> float:
    """Returns the tokens a second that an iterable yields while it is read."""
    started = time.perf_counter()
    tokens = sum(token_counts)
    return tokens / (time.perf_counter() - started)


def _write(path: Path, prompts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    return path


def _save_toy_model(folder: Path) -> Path:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(_LONG_WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(_LONG_WORDS), max_position_embeddings=16, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def _peak_mebibytes(model: Path, prompts: Path) -> float:
    """Runs a job and returns its peak memory. It is sampled, since Linux starts a child's peak at its parent's."""
    command = [sys.executable, "-m", "optimum_tpu", "batch", "--model-id", str(model), "--num-shard", "1"]
    command += ["--input", str(prompts), "--output", f"{prompts}.out", "--max-new-tokens", "1"]
    command += ["--max-batch-size", "1"]  # one shape: the compiler's memory, for a shape met by chance, would swamp all
    log = Path(f"{prompts}.log")
    peak = 0
    environment = os.environ | {"JAX_PLATFORMS": "cpu", disk_cache.VARIABLE: str(model.parent / "cache")}
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, env=environment) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(_SAMPLE_SECONDS)
    if child.returncode:
        raise OptimumTPUError(f"the batch job ended with status {child.returncode}: {log.read_text()[-500:]}")
    return peak / 2**20
