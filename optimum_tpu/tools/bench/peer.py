"""transformers on the same device, in each of its modes."""

import gc
import logging
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from optimum_tpu.tools.bench.jobs import PLAIN, Job

logger = logging.getLogger(__name__)
_BATCH = 128  # requests that `generate` runs together
_LEAST_SECONDS = 10  # that a mode is given, however quick another was
_WARM_UP_SECONDS = 3600


def _generate(module: Any, job: Job, patience: float, prompts: list[Tensor], **settings: Any) -> None:
    deadline = time.monotonic() + patience
    order = sorted(range(len(prompts)), key=job.outputs.__getitem__)  # a batch runs as long as its longest output
    for first in range(0, len(order), _BATCH):
        rows = [prompts[i] for i in order[first : first + _BATCH]]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(x, True, 0, "left").to(module.device)
            for x in (rows, [torch.ones_like(row) for row in rows])
        )
        new, left = job.outputs[order[first + len(rows) - 1]], deadline - time.monotonic()
        module.generate(ids, attention_mask=mask, max_new_tokens=new, max_time=left, **PLAIN, **settings).cpu()
        if time.monotonic() >= deadline:
            raise TimeoutError


def _continuous(manager: Any, job: Job, patience: float, prompts: list[Tensor]) -> None:
    deadline, generated = time.monotonic() + patience, 0
    requests = [manager.add_request(ids.tolist(), max_new_tokens=new) for ids, new in zip(prompts, job.outputs)]
    for _ in requests:
        if (result := manager.get_result(timeout=max(0, deadline - time.monotonic()))) is None or result.error:
            for request in requests:
                manager.cancel_request(request)
            raise TimeoutError if time.monotonic() >= deadline else RuntimeError(result and result.error)
        generated += len(result.generated_tokens)
    if generated != sum(job.outputs):
        raise RuntimeError(f"it generated {generated} tokens of {sum(job.outputs)}")


def _rate(module: Any, job: Job, mode: str, patience: float) -> float:
    """Raises TimeoutError if a timed run takes over `patience` seconds."""
    vocab_size = module.config.get_text_config().vocab_size
    with ExitStack() as stack:
        if mode == "continuous":
            config = transformers.GenerationConfig(**PLAIN | {"eos_token_id": -1, "max_new_tokens": max(job.outputs)})
            manager = stack.enter_context(module.continuous_batching_context_manager(generation_config=config))
            run = partial(_continuous, manager)
        else:  # on a GPU, transformers compiles the forward pass whenever the cache is static
            settings: dict[str, Any] = {"cache_implementation": "static"} if mode == "compiled" else {}
            run = partial(_generate, module, **settings)
        for warm_up in [job, job] if mode == "compiled" else [Job.even(2, 8, 8)]:
            run(warm_up, _WARM_UP_SECONDS, warm_up.draw(vocab_size))
        return job.rate(partial(run, job, patience), vocab_size, warm_ups=int(job.is_even and mode != "compiled"))


@dataclass(frozen=True)
class Peer:
    modes: Collection[str]
    seconds: float  # after which a run is stopped

    def measure(
        self, load: Callable[[torch.dtype], Any], platform: str, dtype: torch.dtype, jobs: dict[str, Job]
    ) -> dict[str, dict[str, float]]:
        """Tokens a second for each job, by mode. A CPU's modes are eager in two types; PyTorch has none for a TPU."""
        rates: dict[str, dict[str, float]] = {name: {} for name in jobs}
        on_gpu = platform == "gpu" and torch.cuda.is_available()
        dtypes = [dtype] if on_gpu else [torch.float32, torch.bfloat16] if platform == "cpu" else []
        for dtype in dtypes if jobs and self.modes else ():
            with torch.device("cuda" if on_gpu else "cpu"):
                module = load(dtype).eval()
            for mode in self.modes if on_gpu else ["eager"]:
                for name, job in jobs.items():
                    if mode != "compiled" or job.is_even:  # it would compile for every batch
                        rates[name] |= self._one(module, job, mode, mode if on_gpu else str(dtype), rates[name])
                        _free(module)
            del module
            _free(None)
        return rates

    def _one(self, module: Any, job: Job, mode: str, name: str, others: dict[str, float]) -> dict[str, float]:
        """A run is also stopped once another mode has beaten it. Its figure is then only a bound."""
        tokens, label = sum(job.outputs), f"transformers {name}"
        patience = min([self.seconds, *(max(_LEAST_SECONDS, tokens / rate) for rate in others.values())])
        try:
            rate = _rate(module, job, mode, patience)
        except TimeoutError:
            label, rate = f"{label}, at most", tokens / patience
        except Exception as error:  # not every mode runs every model
            logger.warning(f"{label} failed on {job}: {str(error)[:200]}")
            return {}
        logger.info(f"{job}: {label} {rate:,.1f} tokens/s")
        return {label: rate}


def _free(module: Any) -> None:
    if module is not None:
        vars(module).pop("_cache", None)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
