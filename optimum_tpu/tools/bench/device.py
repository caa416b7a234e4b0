"""The two ceilings of the device at hand, and a check that what is timed is also right."""

import time
from dataclasses import dataclass

import torch
import transformers

from optimum_tpu.api.auto import AutoModelForCausalLM
from optimum_tpu.errors import DeviceError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.runtimes.protocol import Array, Runtime
from optimum_tpu.tools.bench.shapes import shape_config


@dataclass(frozen=True)
class Rates:
    """What one device can do."""

    bytes_per_second: float  # read and written, in a copy
    flops_per_second: float

    @classmethod
    def measure(cls, runtime: Runtime, dtype: torch.dtype) -> "Rates":
        size = 2048 if runtime.platform == "cpu" else 8192
        long = b.placeholder("long", (8 * size, size), torch.float32)
        copy_seconds = _seconds(runtime, b.pointwise(Op.NEG, long), long)
        x = b.placeholder("x", (size, size), dtype)
        weight = b.placeholder("weight", (size, size), dtype)
        product_seconds = _seconds(runtime, b.linear(x, weight), x, weight)
        return cls(2 * long.nbytes / copy_seconds, 2 * size**3 / product_seconds)


def _seconds(runtime: Runtime, result: Node, *inputs: Node) -> float:
    """Times a call, as the best of a few bursts in which each result is the next call's first input."""

    def random(x: Node) -> Array:
        """Places random values, which draw the most power. They are scaled to survive many products."""
        rows = torch.randn(x.shape[1], x.shape[1]) / x.shape[1] ** 0.5
        return runtime.place(x, lambda _: rows.to(x.dtype).repeat(x.shape[0] // len(rows), 1))

    value, *others = map(random, inputs)
    program = runtime.compile(Graph(inputs, (result,), () if others else inputs))
    corner = runtime.compile(Graph(inputs[:1], (b.cast(b.narrow(inputs[0], 0, 0, 1), torch.float32),)))
    burst = 3 if runtime.platform == "cpu" else 20
    times = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(burst):
            (value,) = program(value, *others)
        runtime.read(corner(value)[0])
        times.append((time.perf_counter() - started) / burst)
    return min(times)


def check_parity(runtime: Runtime) -> None:
    """Raises unless a small Llama's greedy tokens in float32 equal transformers', over a batch with chunked prefill."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1000}
    config = shape_config("llama-8b", **sizes, num_attention_heads=8, num_key_value_heads=2, initializer_range=0.08)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        ids = torch.randint(1000, (2, 96))
    options = {"runtime": runtime.name, "tensor_parallel": runtime.devices, "max_step_tokens": 64, "cache_tokens": 1024}
    settings = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(ids)}
    ours = AutoModelForCausalLM.from_model(module, **options).generate(ids, **settings)
    if not torch.equal(ours, module.generate(ids, **settings)):
        raise DeviceError("a small model's tokens differ from transformers' on this device, so it is not timed")
