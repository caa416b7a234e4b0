"""A batch job's memory, as its input grows."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow
import pyarrow.parquet
import tokenizers
import transformers

from optimum_tpu import disk_cache
from optimum_tpu.errors import OptimumTPUError
from optimum_tpu.options import LoadOptions
from optimum_tpu.tools.bench.results import Result

# Few tokens and many bytes: the rows run quickly, and a job that kept them would grow by a kilobyte for each.
_LONG_WORDS = [f"{i:02}" * 128 for i in range(64)]
_WORDS_IN_A_ROW = 4
_ROW_GROUP = 10_000
_OPTIONS: dict[str, Any] = {"tensor_parallel": 1, "max_batch_size": 32, "max_step_tokens": 128}
# The compiler's memory, for a shape that a job meets by chance, would swamp all else.
_COMPILE_ALL = f"""
import sys
from optimum_tpu.loading.load import LoadOptions, load_pretrained
load_pretrained(sys.argv[1], LoadOptions(**{_OPTIONS})).warm_up()
"""
_SAMPLE_SECONDS = 0.02


def measure(sizes: Sequence[int] = (100_000, 1_000_000)) -> list[Result]:
    """Measures the command's peak memory from Parquet to Parquet at each number of rows, in a process of its own.

    It runs a toy model on the CPU, whose weights can hide no growth.
    """
    with tempfile.TemporaryDirectory() as scratch:
        model = _save_toy_model(Path(scratch, "model"))
        subprocess.run([sys.executable, "-c", _COMPILE_ALL, model], env=_environment(model), check=True)
        peaks = [_peak_mebibytes(model, _write_rows(Path(scratch, f"{size}.parquet"), size)) for size in sizes]
    return [
        Result(f"batch job, peak memory at {size:,} rows", peak, "MiB", details={"of the smallest": peak / peaks[0]})
        for size, peak in zip(sizes, peaks)
    ]


def _write_rows(path: Path, rows: int) -> Path:
    rng = random.Random(0)
    with pyarrow.parquet.ParquetWriter(path, pyarrow.schema({"review": pyarrow.string()})) as writer:
        for start in range(0, rows, _ROW_GROUP):
            count = min(_ROW_GROUP, rows - start)
            reviews = [" ".join(rng.choices(_LONG_WORDS, k=_WORDS_IN_A_ROW)) for _ in range(count)]
            writer.write_table(pyarrow.table({"review": reviews}))
    return path


def _save_toy_model(folder: Path) -> Path:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(_LONG_WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(_LONG_WORDS), max_position_embeddings=16, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def _environment(model: Path) -> dict[str, str]:
    return os.environ | {"JAX_PLATFORMS": "cpu", disk_cache.VARIABLE: str(model.parent / "cache")}


def _peak_mebibytes(model: Path, prompts: Path) -> float:
    """Runs a job and returns its peak memory. It is sampled, since Linux starts a child's peak at its parent's."""
    command = [sys.executable, "-m", "optimum_tpu", "batch", "--model-id", str(model), *LoadOptions(**_OPTIONS).flags]
    command += ["--input", str(prompts), "--column", "review", "--keep", "review"]
    command += ["--output", f"{prompts}.out.parquet", "--max-new-tokens", "1"]
    log = Path(f"{prompts}.log")
    peak = 0
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, env=_environment(model)) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(_SAMPLE_SECONDS)
    if child.returncode:
        raise OptimumTPUError(f"the batch job ended with status {child.returncode}: {log.read_text()[-500:]}")
    return peak / 2**20
