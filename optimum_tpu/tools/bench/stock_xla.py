"""Warm generation beside transformers' own `generate`, on the same torch_xla device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.api.model import Model
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.runtimes.protocol import Runtime
from optimum_tpu.tools.bench.jobs import PLAIN, Job
from optimum_tpu.tools.bench.results import Result

# transformers compiles anew for each token, and each of its tokens is slower than the last. So a short job favours it.
JOB = Job.even(1, 8, 8)


def measure(
    runtime: Runtime, dtype: torch.dtype, theirs: Callable[[torch.dtype], Any], ours: Callable[[], Model]
) -> list[Result]:
    """`theirs` and `ours` load the same model. The peer goes first: our cache takes the memory that is left."""
    if runtime.name != "torch_xla":
        raise UnsupportedError("transformers runs on an XLA device only through torch_xla: pass --runtime torch_xla")
    from optimum_tpu.runtimes.torch_xla.devices import sync

    def synced(_: Tensor, scores: Tensor) -> Tensor:
        sync()
        return scores

    module = theirs(dtype).eval().to("xla")
    peers = {
        "transformers on XLA": _rate(module),
        "transformers on XLA, synced after each token": _rate(module, logits_processor=[synced]),
    }
    del module
    model = ours()
    result = Result(f"{JOB}, warm", _rate(model), "tokens/s", peers)
    model.close()
    return [result]


def _rate(model: Any, **settings: Any) -> float:
    def generate(prompts: list[Tensor]) -> None:
        ids = torch.stack(prompts)
        ids, mask = ids.to(model.device), torch.ones_like(ids).to(model.device)
        model.generate(ids, attention_mask=mask, max_new_tokens=JOB.outputs[0], **PLAIN, **settings).cpu()

    return JOB.rate(generate, model.config.get_text_config().vocab_size)
