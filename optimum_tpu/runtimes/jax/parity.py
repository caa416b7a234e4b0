"""The cases on which `doctor` checks each kernel, on the device at hand."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from optimum_tpu.graph.layers import GroupedProduct
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.kernels import check, dispatch
from optimum_tpu.kernels.protocol import Target

_DECODE_AND_PREFILL = [(200, 201), (0, 1), (120, 161), (0, 17)]  # one chunk crosses into a new page


def comparisons(target: Target) -> Iterator[tuple[str, Callable[[], float], float]]:
    """Yields for each case a name, a function that gives the largest error, and the error that rounding explains."""
    platform = target.platform
    dtype, tolerance = (torch.float32, 1e-4) if platform == "cpu" else (torch.bfloat16, 5e-2)
    plain = Attention(heads=4, kv_heads=2, key_size=128, value_size=128, dtype=dtype, scale=128**-0.5)
    layers = {
        "attention": plain,
        "attention with narrow heads, a window and a cap": replace(
            plain, key_size=64, value_size=64, window=20, softcap=2.0
        ),
        "attention with sinks": replace(plain, sinks=True),
    }
    for name, layer in layers.items():
        measure = partial(check.attention_error, layer, target, _DECODE_AND_PREFILL, 64, 128)
        yield f"{name} ({dispatch.kernel_name(layer, target)})", measure, tolerance
    product = GroupedProduct(6, 256, 384, 2, dtype)
    yield "experts", partial(check.experts_error, product, platform, 32), tolerance
