"""transformers on the same device, in each of its modes."""

import gc
import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from optimum_tpu.bench.jobs import PLAIN, Job

logger = logging.getLogger(__name__)
_BATCH = 128  # requests that `generate` runs together
_LEAST_SECONDS, _MOST_SECONDS = 10, 600  # that continuous batching is given for a job


def _generate(module: Any, job: Job, prompts: list[Tensor], **settings: Any) -> None:
    order = sorted(range(len(prompts)), key=job.outputs.__getitem__)  # a batch runs as long as its longest output
    for first in range(0, len(order), _BATCH):
        rows = [prompts[i] for i in order[first : first + _BATCH]]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(x, True, 0, "left").to(module.device)
            for x in (rows, [torch.ones_like(row) for row in rows])
        )
        new = job.outputs[order[first + len(rows) - 1]]
        module.generate(ids, attention_mask=mask, max_new_tokens=new, **PLAIN, **settings).cpu()


def _continuous(manager: Any, job: Job, patience: float, prompts: list[Tensor]) -> None:
    deadline, generated = time.monotonic() + patience, 0
    requests = [manager.add_request(ids.tolist(), max_new_tokens=new) for ids, new in zip(prompts, job.outputs)]
    for _ in requests:
        if (result := manager.get_result(timeout=max(0, deadline - time.monotonic()))) is None or result.error:
            for request in requests:
                manager.cancel_request(request)
            late = f"stopped after {patience:.0f} s, so it gives under {sum(job.outputs) / patience:.0f} tokens/s"
            raise RuntimeError(late if time.monotonic() >= deadline else result and result.error)
        generated += len(result.generated_tokens)
    if generated != sum(job.outputs):
        raise RuntimeError(f"it generated {generated} tokens of {sum(job.outputs)}")


def _rate(module: Any, job: Job, mode: str, best: float | None) -> float:
    """Without FlashAttention, continuous batching can take hours. It is stopped once it cannot beat the `best` rate."""
    vocab_size, warm_ups = module.config.get_text_config().vocab_size, int(job.is_even)
    if mode == "continuous":
        config = transformers.GenerationConfig(**PLAIN | {"eos_token_id": -1, "max_new_tokens": max(job.outputs)})
        with module.continuous_batching_context_manager(generation_config=config) as manager:
            _continuous(manager, short := Job.even(2, 8, 8), _MOST_SECONDS, short.draw(vocab_size))
            patience = max(_LEAST_SECONDS, sum(job.outputs) / best) if best else _MOST_SECONDS
            return job.rate(partial(_continuous, manager, job, patience), vocab_size, warm_ups)
    # On a GPU, transformers compiles the forward pass whenever the cache is static.
    settings: dict[str, Any] = {"cache_implementation": "static"} if mode == "compiled" else {}
    return job.rate(partial(_generate, module, job, **settings), vocab_size, warm_ups * (1 + (mode == "compiled")))


def measure(
    load: Callable[[torch.dtype], Any], platform: str, dtype: torch.dtype, jobs: dict[str, Job], modes: Collection[str]
) -> dict[str, dict[str, float]]:
    """Tokens a second for each job, by mode. On a CPU the modes are eager in two types; PyTorch has none for a TPU."""
    rates: dict[str, dict[str, float]] = {name: {} for name in jobs}
    on_gpu = platform == "gpu" and torch.cuda.is_available()
    dtypes = [dtype] if on_gpu else [torch.float32, torch.bfloat16] if platform == "cpu" else []
    for dtype in dtypes if jobs and modes else ():
        with torch.device("cuda" if on_gpu else "cpu"):
            module = load(dtype).eval()
        for mode in modes if on_gpu else ["eager"]:
            for name, job in jobs.items():
                if mode == "compiled" and not job.is_even:  # it would compile for every batch
                    continue
                label = f"transformers {mode if on_gpu else dtype}"
                try:
                    rates[name][label] = _rate(module, job, mode, max(rates[name].values(), default=None))
                    logger.info(f"{label}, {job}: {rates[name][label]:,.1f} tokens/s")
                except Exception as error:  # not every mode runs every model
                    logger.warning(f"{label} has no figure for {job}: {str(error)[:200]}")
                _free(module)
        del module
        _free(None)
    return rates


def _free(module: Any) -> None:
    if module is not None:
        vars(module).pop("_cache", None)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
