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

from optimum_tpu.tools.bench.request_sets import FIXED_LENGTH, RequestSet

logger = logging.getLogger(__name__)
_BATCH_SIZE = 128  # requests that `generate` runs together
_MIN_TIMEOUT_SECONDS = 10  # that a mode is given, however quick another was
_WARM_UP_TIMEOUT_SECONDS = 3600
_SMALL_WARM_UP = RequestSet.uniform(2, prompt=8, output=8)


@dataclass(frozen=True)
class Peer:
    """The modes of transformers to measure."""

    modes: Collection[str]
    seconds: float  # after which a run is stopped

    def measure(
        self, load: Callable[[torch.dtype], Any], platform: str, dtype: torch.dtype, workloads: dict[str, RequestSet]
    ) -> dict[str, dict[str, float]]:
        """Returns tokens a second for each workload, by mode.

        A CPU's modes are eager in two types. PyTorch has none for a TPU.
        """
        rates: dict[str, dict[str, float]] = {name: {} for name in workloads}
        if not workloads or not self.modes:
            return rates
        if platform == "gpu" and torch.cuda.is_available():
            self._add_rates(rates, partial(load, dtype), "cuda", {mode: mode for mode in self.modes}, workloads)
        elif platform == "cpu":
            for cpu_dtype in (torch.float32, torch.bfloat16):
                self._add_rates(rates, partial(load, cpu_dtype), "cpu", {"eager": str(cpu_dtype)}, workloads)
        return rates

    def _add_rates(
        self,
        rates: dict[str, dict[str, float]],
        load: Callable[[], Any],
        device: str,
        labels: dict[str, str],
        workloads: dict[str, RequestSet],
    ) -> None:
        """Loads the model, measures each workload in each mode that has a label, and frees the model."""
        with torch.device(device):
            module = load().eval()
        for mode, label in labels.items():
            for name, requests in workloads.items():
                if mode == "compiled" and not requests.is_uniform:  # it would compile for every batch
                    continue
                if mode != "eager" and requests.arguments:  # not every mode takes them
                    continue
                rates[name] |= self._labelled_rate(module, requests, mode, f"transformers {label}", rates[name])
                vars(module).pop("_cache", None)  # the static cache that `generate` keeps
                _free_memory()
        del module
        _free_memory()

    def _labelled_rate(
        self, module: Any, requests: RequestSet, mode: str, label: str, other_rates: dict[str, float]
    ) -> dict[str, float]:
        """Returns the mode's rate under its label, or nothing if the mode fails.

        A run is also stopped once another mode has beaten it. Its figure is then only a bound.
        """
        tokens = sum(requests.outputs)
        timeout = self.seconds
        if other_rates:
            best_seconds = tokens / max(other_rates.values())
            timeout = min(timeout, max(_MIN_TIMEOUT_SECONDS, best_seconds))
        try:
            rate = _tokens_per_second(module, requests, mode, timeout)
        except TimeoutError:
            label += ", at most"
            rate = tokens / timeout
        except Exception as error:  # not every mode runs every model
            logger.warning(f"{label} failed on {requests}: {str(error)[:200]}")
            return {}
        logger.info(f"{requests}: {label} {rate:,.1f} tokens/s")
        return {label: rate}


def _tokens_per_second(module: Any, requests: RequestSet, mode: str, timeout: float) -> float:
    """Warms a mode up and measures it. Raises TimeoutError if a timed run takes over `timeout` seconds."""
    vocab_size = module.config.get_text_config().vocab_size
    with ExitStack() as stack:
        if mode == "continuous":
            settings = FIXED_LENGTH | {"eos_token_id": -1, "max_new_tokens": max(requests.outputs)}
            config = transformers.GenerationConfig(**settings)
            manager = stack.enter_context(module.continuous_batching_context_manager(generation_config=config))
            run = partial(_run_continuous, manager)
        elif mode == "compiled":  # on a GPU, transformers compiles the forward pass whenever the cache is static
            run = partial(_run_batches, module, cache_implementation="static")
        else:
            run = partial(_run_batches, module)

        first_runs = [requests, requests] if mode == "compiled" else [_SMALL_WARM_UP]
        for first_run in first_runs:
            run(first_run, _WARM_UP_TIMEOUT_SECONDS, first_run.random_prompts(vocab_size))
        full_warm_ups = 1 if requests.is_uniform and mode != "compiled" else 0
        return requests.tokens_per_second(partial(run, requests, timeout), vocab_size, full_warm_ups)


def _run_batches(module: Any, requests: RequestSet, timeout: float, prompts: list[Tensor], **arguments: Any) -> None:
    """Runs the requests through `generate`. A batch runs as long as its longest output, so like ones go together."""
    deadline = time.monotonic() + timeout
    order = sorted(range(len(prompts)), key=lambda index: requests.outputs[index])
    for start in range(0, len(order), _BATCH_SIZE):
        batch = order[start : start + _BATCH_SIZE]
        ids = _pad_left([prompts[index] for index in batch])
        mask = _pad_left([torch.ones_like(prompts[index]) for index in batch])
        output = module.generate(
            ids.to(module.device),
            attention_mask=mask.to(module.device),
            max_new_tokens=requests.outputs[batch[-1]],
            max_time=deadline - time.monotonic(),
            **FIXED_LENGTH | requests.arguments | arguments,
        )
        getattr(output, "sequences", output).cpu()  # waits for the device
        if time.monotonic() >= deadline:
            raise TimeoutError


def _pad_left(rows: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")


def _run_continuous(manager: Any, requests: RequestSet, timeout: float, prompts: list[Tensor]) -> None:
    """Runs the requests through transformers' continuous batching."""
    deadline = time.monotonic() + timeout
    request_ids = [
        manager.add_request(prompt.tolist(), max_new_tokens=output) for prompt, output in zip(prompts, requests.outputs)
    ]
    generated = 0
    for _ in request_ids:
        result = manager.get_result(timeout=max(0, deadline - time.monotonic()))
        if result is None or result.error:
            for request_id in request_ids:
                manager.cancel_request(request_id)
            if time.monotonic() >= deadline:
                raise TimeoutError
            raise RuntimeError(result.error if result else "it gave no result")
        generated += len(result.generated_tokens)
    if generated != sum(requests.outputs):
        raise RuntimeError(f"it generated {generated} tokens of {sum(requests.outputs)}")


def _free_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
