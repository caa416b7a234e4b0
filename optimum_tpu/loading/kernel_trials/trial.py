"""What a comparison consists of, and the made-up document that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from optimum_tpu.engine.limits import Limits
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node, closed
from optimum_tpu.graph.ops import Op

Values = dict[Node, Tensor]  # for some of a graph's inputs
_POOL_NUMBERS = 2**20


@dataclass(frozen=True)
class Trial:
    graph: Graph  # gives the largest error, relative to the largest expected value
    steps: list[Values]  # it is run on each


@dataclass(frozen=True)
class Comparison:
    """The portable path's program for a layer, and the trials that are held against its result."""

    document: Values
    reference: Graph
    expected: Node  # the input by which trials take the reference's result
    trials: list[Trial]
    dtype: torch.dtype  # that the layer computes in, from which the tolerance follows

    @property
    def graphs(self) -> list[Graph]:
        return [self.reference, *(trial.graph for trial in self.trials)]


def step_sizes(limits: Limits) -> list[int]:
    """Lists the steps for which kernels choose different blocks: the smallest, a full batch, and the largest."""
    return sorted({limits.token_buckets[0], limits.token_bucket(limits.max_batch_size), limits.token_buckets[-1]})


class Document:
    """Makes inputs, and holds their values."""

    def __init__(self) -> None:
        self.values: Values = {}
        self.random = np.random.default_rng(0)

    def given(self, value: np.ndarray, dtype: torch.dtype = torch.int32) -> Node:
        node = b.placeholder("", value.shape, dtype)
        self.values[node] = torch.from_numpy(value).to(dtype)
        return node

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, deviation: float = 1.0) -> Node:
        return self.drawn(shape, dtype, lambda size: self.random.normal(0, deviation, size))

    def drawn(self, shape: tuple[int, ...], dtype: torch.dtype, draw: Callable[[tuple[int, int]], np.ndarray]) -> Node:
        """Returns numbers that `draw` gives. The devices pick rows from a small pool: experts can take gigabytes."""
        width = shape[-1]
        pool = draw((_POOL_NUMBERS // width, width))
        picks = self.random.integers(len(pool), size=shape[:-1])
        return b.take(self.given(pool, dtype), 0, self.given(picks))


def relative_error(result: Node, wanted: Node, expected: Node) -> Graph:
    def largest(x: Node) -> Node:
        sizes = b.pointwise(Op.ABS, b.reshape(x, (prod(x.shape),)), dtype=torch.float32)
        finite = b.pointwise(Op.LT, sizes, inf)  # a maximum may pass over NaN
        return b.reduce(Op.AMAX, b.where(finite, sizes, inf, torch.float32), 0)

    difference = b.pointwise(Op.SUB, result, wanted, dtype=torch.float32)
    return closed(b.pointwise(Op.DIV, largest(difference), largest(expected)))
