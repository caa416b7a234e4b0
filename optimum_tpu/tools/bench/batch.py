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
from optimum_tpu.batch.job import Job, opened
from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.settings import Settings
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import OptimumTPUError
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.parameters import eos_token_ids
from optimum_tpu.tools.bench.results import Result

# Few tokens and many bytes: the rows run quickly, and a job that kept them would grow by a kilobyte for each.
_LONG_WORDS = [f"{i:02}" * 128 for i in range(64)]
_WORDS = "the a of river stone light morning city north paper quiet under garden machine winter story".split()


def peak_memory(sizes: Sequence[int] = (10_000, 100_000)) -> list[Result]:
    """Of the command, in a process of its own. It runs a toy model on the CPU, whose weights can hide no growth."""
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        model, peaks = _save_toy_model(Path(scratch, "model")), []
        for run, size in enumerate((16, *sizes)):  # the first fills the compile cache
            prompts = (" ".join(rng.choices(_LONG_WORDS, k=4)) for _ in range(size))
            peaks.append(_peak_mebibytes(model, _write(Path(scratch, f"{run}.jsonl"), prompts)))
    return [
        Result(f"batch job, peak memory at {size:,} rows", peak, "MiB", details={"of the smallest": peak / peaks[1]})
        for size, peak in zip(sizes, peaks[1:])
    ]


def throughput(
    model_id: str, options: LoadOptions, rows: int = 96, new_tokens: int = 24, rounds: int = 2
) -> list[Result]:
    """A job from file to file, beside the engine given the same prompts as token ids. The best round of each counts."""
    rng, settings = random.Random(0), Settings.of(max_new_tokens=new_tokens, temperature=0, repetition_penalty=1)
    prompts = [" ".join(rng.choices(_WORDS, k=rng.randint(4, 24))) for _ in range(rows)]
    with tempfile.TemporaryDirectory() as scratch, opened(model_id, options, settings) as (loaded, tokenizer):
        inputs = [Input.scan(_write(Path(scratch, "prompts.jsonl"), prompts), settings)]
        eos = eos_token_ids(loaded.generation_config)
        requests = [Request(tokenizer.encode(prompt), new_tokens, eos_token_ids=eos) for prompt in prompts]
        loaded.engine.warm_up()  # a job's first steps take whatever shape the rows read so far give them
        job_rates, engine_rates = [], []
        for turn in range(rounds + 1):  # the first fills the prefix cache for both
            engine_rates.append(_rate(update.token is not None for update in loaded.engine.stream(requests)))
            with closing(Job(model_id, options, inputs, settings, Path(scratch, f"{turn}.jsonl"))) as job:
                job_rates.append(_rate(result["completion_tokens"] for result in job.run(loaded, tokenizer)))
    name = f"batch job, {rows} rows of up to {new_tokens} new tokens"
    return [Result(name, max(job_rates[1:]), "tokens/s", peers={"engine": max(engine_rates[1:])})]


def _rate(counts: Iterable[int]) -> float:
    started = time.perf_counter()
    return sum(counts) / (time.perf_counter() - started)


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
    """Sampled, since the peak that Linux reports for a child starts at its parent's."""
    command = [sys.executable, "-m", "optimum_tpu", "batch", "--model-id", str(model), "--num-shard", "1"]
    command += ["--input", str(prompts), "--output", f"{prompts}.out", "--max-new-tokens", "1"]
    command += ["--max-batch-size", "1"]  # one shape: the compiler's memory, for a shape met by chance, would swamp all
    log, peak = Path(f"{prompts}.log"), 0
    environment = os.environ | {"JAX_PLATFORMS": "cpu", disk_cache.VARIABLE: str(model.parent / "cache")}
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, env=environment) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if child.returncode:
        raise OptimumTPUError(f"the batch job ended with status {child.returncode}: {log.read_text()[-500:]}")
    return peak / 2**20
