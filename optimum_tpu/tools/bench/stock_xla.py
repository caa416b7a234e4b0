"""Warm generation beside transformers' own `generate`, on the same torch_xla device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.api.model import Model
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.runtimes.protocol import Runtime
from optimum_tpu.tools.bench.request_sets import FIXED_LENGTH, RequestSet
from optimum_tpu.tools.bench.results import Result

# transformers compiles anew for each token, and each of its tokens is slower than the last. So a short run favours it.
_REQUESTS = RequestSet.uniform(1, prompt=8, output=8)


def measure(
    runtime: Runtime, dtype: torch.dtype, load_theirs: Callable[[torch.dtype], Any], load_ours: Callable[[], Model]
) -> list[Result]:
    """Measures the same model in both. transformers goes first, since our cache takes the memory that is left."""
    if runtime.name != "torch_xla":
        raise UnsupportedError("transformers runs on an XLA device only through torch_xla: pass --runtime torch_xla")
    from optimum_tpu.runtimes.torch_xla.devices import sync

    def synced(_: Tensor, scores: Tensor) -> Tensor:
        sync()
        return scores

    module = load_theirs(dtype).eval().to("xla")
    peers = {
        "transformers on XLA": _tokens_per_second(module),
        "transformers on XLA, synced after each token": _tokens_per_second(module, logits_processor=[synced]),
    }
    del module
    model = load_ours()
    result = Result(f"{_REQUESTS}, warm", _tokens_per_second(model), "tokens/s", peers)
    model.close()
    return [result]


def _tokens_per_second(model: Any, **arguments: Any) -> float:
    def generate(prompts: list[Tensor]) -> None:
        ids = torch.stack(prompts)
        sequences = model.generate(
            ids.to(model.device),
            attention_mask=torch.ones_like(ids).to(model.device),
            max_new_tokens=_REQUESTS.outputs[0],
            **FIXED_LENGTH,
            **arguments,
        )
        sequences.cpu()  # waits for the device

    return _REQUESTS.tokens_per_second(generate, model.config.get_text_config().vocab_size)
