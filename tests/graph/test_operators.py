"""Tracing and lowering together equal PyTorch, and so does the interpreter that prepares weights."""

import pytest
import torch
from torch.nn import functional

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.executor import sampling
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.check import checked
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Graph
from optimum_tpu.graph.ops import COMPARISONS, POINTWISE
from optimum_tpu.runtimes import open_runtime
from tests.runtimes.running import computed


def call(names, *arguments):
    return [getattr(torch, name)(*arguments) for name in names.split()]


def written_through_a_view(x):
    y = x.new_empty(x.shape[0], 8)
    y[:, :3], y[:, 3:] = x[:, 5:], x[:, :5]
    y[:, ::2] *= 2
    y[:, 1] = x[:, 0]
    return y


# Each takes floats `[T, 8]` and integers `[T, 8]`, both with negative values.
FUNCTIONS = {
    "unary": lambda x, n: (
        call("neg abs sign floor ceil round exp expm1 sin cos tanh sigmoid erf reciprocal", x)
        + call("log log1p sqrt rsqrt", x.abs())
    ),
    "binary": lambda x, n: [
        *call(
            "add sub mul div maximum minimum remainder " + " ".join(sorted(op.value for op in COMPARISONS)), x, x[:, :1]
        ),
        *(x.abs() ** x, x**2, x**3, 2.0**x, x.clamp(-0.5, 0.5), 1 - x, x * n),
    ],
    "integers": lambda x, n: [
        *call("bitwise_and bitwise_or bitwise_xor floor_divide remainder", n, n.abs()[:, :1] + 1),
        *(~n, n // 3, n % 3, n / 2, (n > 0) & ~(x > 0), sampling.hash32(n.int()), x.int()),
    ],
    "truncation": lambda x, n: [x * torch.full((8,), 2.7, dtype=torch.int32), x.sum(1, dtype=torch.int32)],
    "activations": lambda x, n: [
        *(getattr(functional, name)(x) for name in ("silu", "gelu", "relu", "softplus", "elu", "mish", "leaky_relu")),
        functional.gelu(x, approximate="tanh"),
        x.softmax(1),
        x.log_softmax(1),
    ],
    "norms": lambda x, n: [
        functional.layer_norm(x, [8]),
        functional.rms_norm(x, [8]),
        x.var(1),
        functional.normalize(x),
    ],
    "reductions": lambda x, n: [*call("sum mean amax amin argmax cumsum", x, 1), *x.max(1), *x.topk(3), (n > 3).any(1)],
    "shapes": lambda x, n: [
        x.view(-1, 2, 4).transpose(1, 2).flatten(1),
        x[:, 1::3],
        torch.stack(x.chunk(2, 1), -1),
        x.repeat_interleave(2, 1),
        x.repeat(1, 2),
        functional.pad(x, (1, 2)),
        written_through_a_view(x),
    ],
    "indexing": lambda x, n: [
        x.gather(1, n % 8),
        x.scatter(1, n[:, :1] % 8, 5.0),
        torch.arange(8.0)[n],
        x.masked_fill(n > 0, -torch.inf),
        functional.one_hot(n[:, 0] % 8, 8),
    ],
    "products": lambda x, n: [
        functional.linear(x, torch.ones(3, 8), torch.arange(3.0)),
        x.view(-1, 2, 4) @ x.view(-1, 4, 2),
    ],
}
INPUTS = [b.placeholder("x", (1, 8), dtype, token_dim=0) for dtype in (torch.float32, torch.int32)]


def traced(function):
    return trace(lambda x, n: function(x, n.long()), INPUTS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_equal_pytorch(runtime, name, rounding):
    generator, opened = torch.Generator().manual_seed(0), open_runtime(runtime, 1)
    x, n = torch.randn(5, 8, generator=generator), torch.randint(-8, 8, (5, 8), generator=generator)
    graph = checked(traced(FUNCTIONS[name]).sized(5), "tracing")
    compiled = list(map(torch.tensor, computed(opened, graph, x, n.int())))
    for results in (compiled, graph.run(evaluate, (x, n.int()))):
        for ours, theirs in zip(results, FUNCTIONS[name](x, n), strict=True):
            torch.testing.assert_close(ours.double(), theirs.double(), rtol=rounding, atol=rounding / 10)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("outputs", [5, 9001])  # a CPU takes the second in blocks that do not divide it
def test_a_product_with_int8_weights_is_exact_and_keeps_a_nan_to_its_row(runtime, outputs, rows):
    generator, opened = torch.Generator().manual_seed(0), open_runtime(runtime, 1)
    x = torch.randint(-8, 8, (rows, 512), generator=generator).float()
    weight = torch.randint(-127, 128, (outputs, 512), generator=generator, dtype=torch.int8)
    x[:-1, 0] = torch.nan
    inputs = tuple(b.placeholder("", tensor.shape, tensor.dtype) for tensor in (x, weight))
    (ours,) = computed(opened, Graph(inputs, (b.linear(*inputs),)), x, weight)
    torch.testing.assert_close(torch.tensor(ours), x @ weight.float().T, rtol=0, atol=0, equal_nan=True)


def test_every_pointwise_operator_is_among_them():
    assert {node.op for name in ("unary", "binary", "integers") for node in traced(FUNCTIONS[name]).nodes} >= POINTWISE


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.cumsum(0),
        lambda x, n: x - x.mean(0),
        lambda x, n: x.roll(1, 0),
        lambda x, n: x / x.shape[0],
        lambda x, n: x / torch.full((8,), x.shape[0]),
        lambda x, n: x + torch.arange(x.shape[0], 0, -1)[:, None],
        lambda x, n: x + x[-1],
        lambda x, n: x @ x.T,
        lambda x, n: x.T.reshape(-1, 8),
        lambda x, n: x if x.shape[0] > 4 else -x,
    ],
)
def test_whatever_relates_tokens_outside_attention_is_refused(function):
    with pytest.raises(UnsupportedError):
        traced(function)
